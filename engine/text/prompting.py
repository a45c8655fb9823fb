"""Lays a chat out as a prompt. What the model's template cannot show is written into plain messages."""

import json
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple, Self

from engine.text.chat import Chat, Json, JsonAnswer, Message
from engine.text.layout import CALL_FORMATS, END_THINK, TAGGED, THINK, CallFormat, ReplyLayout
from engine.text.markers import Disguise
from engine.text.template import ChatTemplate, TemplateError

_TOOL_LIST = "These tools are available, one on each line:\n<tools>\n{}\n</tools>"
# Small models copy any tag that these name, and without the second they repeat the call or its result.
_HOW_TO_CALL = (
    "For each function call, reply with a JSON object that has the function's name and arguments, within "
    "<tool_call></tool_call> tags:\n" + TAGGED.write("<function name>", "<arguments as a JSON object>")
)
_AFTER_RESULTS = "Answer in plain words, unless you need another call."
_HOW_TO_ANSWER = "Answer with JSON that follows this schema:"

_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "probe_description",
        "parameters": {
            "type": "object",
            "properties": {"probe_key": {"type": "integer", "description": "A key."}},
        },
    },
}
_PROBE_CALL = {
    "id": "probe0001",
    "type": "function",
    "function": {"name": "probe_call", "arguments": {"probe_key": 1}},
}
_PROBE_SYSTEM = {"role": "system", "content": "probe_system"}
_PROBE_USER = {"role": "user", "content": "Hello"}
_PROBE_EXCHANGE: list[Message] = [
    _PROBE_USER,
    {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL]},
    {"role": "tool", "content": "probe_result", "tool_call_id": "probe0001", "name": "probe_call"},
]


@dataclass(frozen=True)
class _Abilities:
    """What a template shows by itself. `calls` is the format that it teaches, if we can read that."""

    system: bool
    tools: bool = False
    calls: CallFormat | None = None
    writes_calls: bool = False
    writes_results: bool = False

    @classmethod
    def probe(cls, template: ChatTemplate) -> Self:
        def shown(messages: list[Message], *tools: Json) -> str:
            with suppress(TemplateError):
                return "".join(template.render(messages, tools).split())
            return ""

        system = "probe_system" in shown([_PROBE_SYSTEM, _PROBE_USER])
        offer, exchange = shown([_PROBE_USER], _PROBE_TOOL), shown(_PROBE_EXCHANGE, _PROBE_TOOL)
        if "probe_description" not in offer:
            return cls(system)
        writes_results = "probe_result" in exchange
        if "probe_call" not in exchange:
            return cls(system, True, TAGGED if TAGGED.trigger in offer else None, False, writes_results)
        for known in CALL_FORMATS:
            if "".join(known.write("probe_call", '{"probe_key": 1}').split()) in exchange:
                return cls(system, True, known, True, writes_results)
        return cls(system)  # its instructions would ask for calls that we cannot read


class Prompt(NamedTuple):
    text: str
    layout: ReplyLayout


class Prompter:
    """Markers in all that the caller wrote are still in `quoting`'s disguise in the prompt."""

    def __init__(self, template: ChatTemplate, quoting: Disguise, *, thinks: bool) -> None:
        self._template = template
        self._quoting = quoting
        self._thinks = thinks
        self._abilities = _Abilities.probe(template)

    def prompt_for(self, chat: Chat) -> Prompt:
        """Raises `TemplateError`."""
        can = self._abilities
        if chat.answer and can.calls and not can.calls.trigger:
            can = _Abilities(can.system)  # such a call could not be told from a JSON answer
        messages: list[Message] = self._quoted(list(chat.messages))
        tools: list[Json] = self._quoted([tool.declaration for tool in chat.tools])
        begun = messages.pop()["content"] if chat.continues else ""
        if not can.writes_calls:
            messages = [_with_calls_as_text(message) for message in messages]
        if not can.writes_results:
            messages = _with_results_as_text(messages)
        before = [_TOOL_LIST.format("\n".join(map(_as_json, tools)))] if tools and not can.tools else []
        before += [_HOW_TO_CALL] if tools and not can.calls else []
        after = [self._quoting.apply(_about(chat.answer))] if chat.answer and chat.answer.schema else []
        if before or after:
            messages = _with_instructions(messages, before, after, has_system=can.system)
        text = self._template.render(messages, tools if can.tools else (), thinking=chat.thinking)
        ending = text[-64:].rstrip()
        may_think = self._thinks and not begun and not ending.endswith(END_THINK)
        return Prompt(text + begun, ReplyLayout(can.calls or TAGGED, may_think, ending.endswith(THINK)))

    def _quoted(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._quoting.apply(value)
        if isinstance(value, list):
            return [self._quoted(item) for item in value]
        if hasattr(value, "items"):
            return {self._quoting.apply(key): self._quoted(item) for key, item in value.items()}
        return value


def _with_calls_as_text(message: Message) -> Message:
    if not (calls := message.get("tool_calls")):
        return message
    functions = [call["function"] for call in calls]
    written = [TAGGED.write(_as_json(one["name"])[1:-1], _as_json(one["arguments"])) for one in functions]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": TAGGED.separator.join(filter(None, [message["content"], *written]))}


def _with_results_as_text(messages: list[Message]) -> list[Message]:
    plain: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            blocks = (f"<tool_response>\n{_unclosing(one['content'])}\n</tool_response>" for one in run)
            plain.append({"role": "user", "content": "\n".join([*blocks, _AFTER_RESULTS])})
        else:
            plain += run
    return plain


def _with_instructions(
    messages: list[Message], before: list[str], after: list[str], *, has_system: bool
) -> list[Message]:
    """Tools come before the system text and a schema after it, so each is cached without what follows."""
    if not messages or (has_system and messages[0]["role"] != "system"):
        messages = [{"role": "system", "content": ""}, *messages]
    first, *rest = messages
    return [{**first, "content": "\n\n".join(filter(None, [*before, first["content"], *after]))}, *rest]


def _about(answer: JsonAnswer) -> str:
    return "\n".join(filter(None, [answer.description, _HOW_TO_ANSWER, _as_json(answer.schema)]))


def _as_json(value: object) -> str:
    return _unclosing(json.dumps(value, ensure_ascii=False))


def _unclosing(text: str) -> str:
    """Our tags are plain text to most models, and what is inside one must not end it."""
    return text.replace("</tool", "<\\/tool")
