"""Lays a chat out as a prompt. What the model's template cannot show is written into plain messages."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from itertools import groupby
from typing import NamedTuple

from saltgate.engine.ignored import Ignored
from saltgate.engine.text import call_history, turns
from saltgate.engine.text.chat import Chat, Json, JsonAnswer, Message, each_text
from saltgate.engine.text.chat_images import ImageMarkers
from saltgate.engine.text.declarations import DeclarationConstraints
from saltgate.engine.text.features import TemplateFeatures
from saltgate.engine.text.formats import TAGGED, ReplyLayout
from saltgate.engine.text.layout import CallFormat, ReasoningFormat
from saltgate.engine.text.markers import MarkerEscaper
from saltgate.engine.text.template import ChatTemplate, TemplateError
from saltgate.engine.text.thinking import TemplateThinking

_ROLES = "user", "assistant", "system"
_TOOL_LIST = "These tools are available, one on each line:\n<tools>\n{}\n</tools>"
# Small models copy any tag that these name, and without the second they repeat the call or its result.
_HOW_TO_TAG = (
    "For each function call, reply with a JSON object that has the function's name and arguments, within "
    "<tool_call></tool_call> tags:"
)
_HOW_TO_CALL = "To call a function, reply in exactly this form:"
_AFTER_RESULTS = "Answer in plain words, unless you need another call."
_HOW_TO_ANSWER = "Answer with JSON that follows this schema:"
_NO_SUCH_OPTION = "The model's chat template has no such option."


class RenderedPrompt(NamedTuple):
    text: str
    layout: ReplyLayout
    ignored: Sequence[Ignored] = ()


class PromptRenderer:
    """Renders chats with one template. Markers that the caller wrote stay escaped by `quoting`.

    `reasoning` is the format of a model that reasons, and `calls` that of its tool calls.
    """

    def __init__(
        self,
        template: ChatTemplate,
        quoting: MarkerEscaper,
        reasoning: ReasoningFormat | None,
        image_marker: str = "",
    ) -> None:
        self._template = template
        self._quoting = quoting
        self._image_marker = image_marker
        probe = [{"type": "image"}, {"type": "text", "text": "probe_mark"}]
        self._writes_images = bool(image_marker) and template.shows(probe, f"{image_marker}probe_mark")
        markers = [marker for marker in quoting.placeholders if marker in template.source]
        self._features = TemplateFeatures.probe(template, markers)
        self._constraints = turns.TemplateConstraints.probe(template)
        self._declarations = DeclarationConstraints.probe(template)
        self._thinking = TemplateThinking.probe(template, reasoning)
        self.calls = self._features.calls or TAGGED

    def prompt_for(self, chat: Chat, now: datetime) -> RenderedPrompt:
        """The prompt for a chat, and the layout of its reply. Raises `TemplateError`."""
        can, constraints = self._features, self._constraints
        if chat.answer and can.calls and not can.calls.needs_trigger:
            can = TemplateFeatures(can.system)  # such a call could not be told from a JSON answer
        calls, messages = can.calls or TAGGED, list(chat.messages)
        if can.writes_calls:  # before the quoting, whose placeholders differ from one start to the next
            messages = call_history.in_format(constraints.met_by_calls(messages), calls)
        messages = list(map(self._quoted, messages))
        images = ImageMarkers(self._image_marker, chat.images) if chat.images else None
        if images:
            messages = list(map(images.added_to, messages))
        tools: list[Json] = each_text([tool.declaration for tool in chat.listed_tools], self._quoting.apply)
        begun = messages.pop()["content"] if chat.continues else ""
        messages = constraints.met_by_roles(_with_history(messages, can))
        before = _about_tools(tools, can) if tools else []
        after = [self._quoting.apply(_about(chat.answer))] if chat.answer and chat.answer.schema else []
        if before or after:
            messages = _with_instructions(messages, before, after, has_system=can.system)
        messages = constraints.met_by_system_text(messages)
        texts = call_history.TextBeforeCalls(calls)
        if not can.writes_text_first:
            messages = list(map(texts.taken_from, messages))
        if images and self._writes_images:
            messages = list(map(images.as_parts, messages))
        messages = list(map(self._thinking.placed_in, messages))
        tools = list(map(self._declarations.met_by, tools)) if can.tools else []
        text, ignored = self._with_options(chat, messages, tools, now)
        text, layout = self._thinking.opening_reply(texts.put_back(text), chat, is_begun=bool(begun))
        return RenderedPrompt(text + begun, replace(layout, calls=calls), ignored)

    def _quoted(self, message: Message) -> Message:
        """Most messages are a role and a text without markers, and need no copy."""
        quote, content = self._quoting.apply, message.get("content")
        is_plain = len(message) == 2 and message.get("role") in _ROLES and isinstance(content, str)
        return message if is_plain and not quote.may_change(message["content"]) else each_text(message, quote)

    def _with_options(
        self, chat: Chat, messages: list[Message], tools: list[Json], now: datetime
    ) -> tuple[str, list[Ignored]]:
        """Runs the template, and says which options it has no use for. An effort is only advice."""
        template, options = self._template, each_text(chat.template_options, self._quoting.apply)
        unused = options.keys() - template.options - {"enable_thinking"}
        ignored = [Ignored(f"chat_template_kwargs.{name}", _NO_SUCH_OPTION) for name in sorted(unused)]
        options = self._thinking.options(chat.thinking) | options
        if (level := self._thinking.effort_for(chat)) and "reasoning_effort" in template.options:
            with suppress(TemplateError):  # it has other levels
                effort = {"reasoning_effort": self._quoting.apply(level)}
                return template.render(messages, tools, effort | options, now), ignored
        if chat.effort and chat.effort.level != "none":
            ignored.append(Ignored(chat.effort.param, "The model has no such level of effort."))
        return template.render(messages, tools, options, now), ignored


def _about_tools(tools: list[Json], can: TemplateFeatures) -> list[str]:
    """What the template does not say of the tools, and of how to call them."""
    listing = [] if can.tools else [_TOOL_LIST.format("\n".join(map(_as_json, tools)))]
    if can.tools and can.calls:
        return listing
    calls = can.calls or TAGGED
    example = calls.write("<function name>", calls.notation.example)
    return [*listing, f"{_HOW_TO_TAG if calls == TAGGED else _HOW_TO_CALL}\n{example}"]


def _with_history(messages: list[Message], can: TemplateFeatures) -> list[Message]:
    """Earlier calls and their results, as the template can show them."""
    if not can.writes_calls:
        messages = [_with_calls_as_text(message, can.calls or TAGGED) for message in messages]
    elif can.wants_json_text:
        messages = list(map(call_history.with_json_text, messages))
    return messages if can.writes_results else _with_results_as_text(messages)


def _with_calls_as_text(message: Message, form: CallFormat) -> Message:
    if not (calls := message.get("tool_calls")):
        return message
    functions = [call["function"] for call in calls]
    written = form.write_all((_as_json(one["name"])[1:-1], _as_json(one["arguments"])) for one in functions)
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], written]))}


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
    """Adds tools before the system text and a schema after it, so each is cached without what follows."""
    if not messages or (has_system and messages[0]["role"] != "system"):
        messages = [{"role": "system", "content": ""}, *messages]
    first, *rest = messages
    return [{**first, "content": "\n\n".join(filter(None, [*before, first["content"], *after]))}, *rest]


def _about(answer: JsonAnswer) -> str:
    return "\n".join(filter(None, [answer.description, _HOW_TO_ANSWER, _as_json(answer.schema)]))


def _as_json(value: object) -> str:
    return _unclosing(json.dumps(value, ensure_ascii=False))


def _unclosing(text: str) -> str:
    """Escapes closing tags. Ours are plain text to most models, and what is inside one must not end it."""
    return text.replace("</tool", "<\\/tool")
