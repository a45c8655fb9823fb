"""How a chat template turns a model's reasoning on and off, and takes earlier reasoning back."""

from dataclasses import dataclass
from typing import Literal, Self

from saltgate.engine.text import probes
from saltgate.engine.text.chat import Chat, Json, Message
from saltgate.engine.text.formats import ReplyLayout
from saltgate.engine.text.layout import ReasoningFormat
from saltgate.engine.text.template import ChatTemplate

Place = Literal["reasoning_content", "thinking", "part"]
"""Where a template looks for a message's reasoning: in one of two fields, or in a part of its content."""

_SWITCHES = "enable_thinking", "thinking"
_PLACES: tuple[Place, ...] = "reasoning_content", "thinking", "part"


@dataclass(frozen=True)
class TemplateThinking:
    """`reasoning` is the format of a model that reasons. `switch` is the template's variable for that.

    If it `needs_closing`, the template knows of reasoning and has no switch. Then only a prompt in which
    reasoning has already ended turns that off.
    """

    reasoning: ReasoningFormat | None
    switch: str = "enable_thinking"
    needs_closing: bool = False
    place: Place = "reasoning_content"

    @classmethod
    def probe(cls, template: ChatTemplate, reasoning: ReasoningFormat | None) -> Self:
        if reasoning is None:
            return cls(None)

        def is_switch(name: str) -> bool:
            on, off = (probes.rendered(template, [probes.USER], **{name: one}) for one in (True, False))
            return on != off

        def is_read(place: Place) -> bool:
            asked, calling, *results = probes.exchange(probes.ID, reasoning_content="probe_reasoning")
            prompt = probes.shown(template, [asked, _moved(calling, place), *results], probes.TOOL)
            return "probe_reasoning" + reasoning.closing in prompt

        switch = next(filter(is_switch, _SWITCHES), None)
        needs_closing = not switch and reasoning.is_in(template.source)
        return cls(reasoning, switch or cls.switch, needs_closing, next(filter(is_read, _PLACES), cls.place))

    def options(self, thinking: bool | None) -> Json:
        return {} if thinking is None else {self.switch: thinking}

    def effort_for(self, chat: Chat) -> str | None:
        """The level to tell the template, if the model may know it."""
        level = chat.effort.level if chat.effort else None
        if not (self.reasoning and (known := self.reasoning.efforts)):
            return level
        return level if level in known else known[0] if chat.thinking is False else None

    def placed_in(self, message: Message) -> Message:
        return _moved(message, self.place)

    def opening_reply(self, prompt: str, chat: Chat, *, is_begun: bool) -> tuple[str, ReplyLayout]:
        """The prompt up to where the reply's own text goes, and where reasoning then stands."""
        if not (markers := self.reasoning):
            return prompt, ReplyLayout()
        is_off = chat.thinking is False and self.needs_closing
        if markers.answer and (is_begun or (is_off and not chat.tools)):  # nothing but the answer can follow
            return prompt + markers.answer, ReplyLayout(reasoning=markers, is_answering=True)
        ending = prompt[-64:].rstrip()
        is_open = ending.endswith(markers.opening)
        # Where a marker begins the answer, the one that closes reasoning ends every other message too.
        is_closed = ending.endswith(markers.closing) and not markers.answer
        if is_off and not is_closed:
            prompt += ("" if is_open else markers.opening) + markers.closing
            is_open, is_closed = False, True
        return prompt, ReplyLayout(
            reasoning=markers,
            may_think=not (is_begun or is_closed),
            is_thinking=is_open,
            has_thought=is_closed and not is_begun and prompt.endswith(markers.closing),
        )


def _moved(message: Message, place: Place) -> Message:
    if not (reasoning := message.get("reasoning_content")):
        return message
    if place != "part":
        return {**message, place: reasoning}
    parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": message["content"]}]
    return {**message, "content": parts}
