"""Lays a chat out as a prompt. What the model's template cannot show is written into plain messages."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

from saltgate.engine.ignored import Ignored
from saltgate.engine.text import turns
from saltgate.engine.text.chat import Chat, Json, JsonAnswer, Message
from saltgate.engine.text.chat_images import ImageMarkers
from saltgate.engine.text.features import TemplateFeatures
from saltgate.engine.text.layout import END_THINK, TAGGED, THINK, CallFormat, ReplyLayout
from saltgate.engine.text.markers import MarkerEscaper
from saltgate.engine.text.template import ChatTemplate, TemplateError

_TOOL_LIST = "These tools are available, one on each line:\n<tools>\n{}\n</tools>"
# Small models copy any tag that these name, and without the second they repeat the call or its result.
_HOW_TO_CALL = (
    "For each function call, reply with a JSON object that has the function's name and arguments, within "
    "<tool_call></tool_call> tags:\n" + TAGGED.write("<function name>", "<arguments as a JSON object>")
)
_AFTER_RESULTS = "Answer in plain words, unless you need another call."
_HOW_TO_ANSWER = "Answer with JSON that follows this schema:"
_NO_SUCH_OPTION = "The model's chat template has no such option."
_CLOSING_TAG = re.compile("<(?=/(?:parameter|function|tool_call))")


class RenderedPrompt(NamedTuple):
    text: str
    layout: ReplyLayout
    ignored: Sequence[Ignored] = ()


class PromptRenderer:
    """Renders chats with one template. Markers that the caller wrote stay escaped by `quoting`."""

    def __init__(
        self, template: ChatTemplate, quoting: MarkerEscaper, *, thinks: bool, image_marker: str = ""
    ) -> None:
        self._template = template
        self._quoting = quoting
        self._thinks = thinks
        self._image_marker = image_marker
        probe = [{"type": "image"}, {"type": "text", "text": "probe_mark"}]
        self._writes_images = bool(image_marker) and template.shows(probe, f"{image_marker}probe_mark")
        self._features = TemplateFeatures.probe(template)
        self._constraints = turns.TemplateConstraints.probe(template)

    def prompt_for(self, chat: Chat) -> RenderedPrompt:
        """The prompt for a chat, and the layout of its reply. Raises `TemplateError`."""
        can, constraints = self._features, self._constraints
        if chat.answer and can.calls and not can.calls.needs_trigger:
            can = TemplateFeatures(can.system)  # such a call could not be told from a JSON answer
        messages = list(chat.messages)
        if can.writes_calls:  # before the quoting, whose placeholders differ from one start to the next
            messages = constraints.met_by_calls(messages)
        if can.calls and can.calls.has_tags:
            messages = [_with_calls_for_tags(message) for message in messages]
        messages = _each_text(messages, self._quoting.apply)
        images = ImageMarkers(self._image_marker, chat.images) if chat.images else None
        if images:
            messages = list(map(images.added_to, messages))
        tools: list[Json] = _each_text([tool.declaration for tool in chat.listed_tools], self._quoting.apply)
        begun = messages.pop()["content"] if chat.continues else ""
        if not can.writes_calls:
            messages = [_with_calls_as_text(message, can.calls or TAGGED) for message in messages]
        if not can.writes_results:
            messages = _with_results_as_text(messages)
        messages = constraints.met_by_roles(messages)
        before = [_TOOL_LIST.format("\n".join(map(_as_json, tools)))] if tools and not can.tools else []
        before += [_HOW_TO_CALL] if tools and not can.calls else []
        after = [self._quoting.apply(_about(chat.answer))] if chat.answer and chat.answer.schema else []
        if before or after:
            messages = _with_instructions(messages, before, after, has_system=can.system)
        messages = constraints.met_by_system_text(messages)
        if images and self._writes_images:
            messages = list(map(images.as_parts, messages))
        text, ignored = self._with_options(chat, messages, tools if can.tools else [])
        ending = text[-64:].rstrip()
        may_think = self._thinks and not begun and not ending.endswith(END_THINK)
        layout = ReplyLayout(can.calls or TAGGED, may_think, ending.endswith(THINK))
        return RenderedPrompt(text + begun, layout, ignored)

    def _with_options(
        self, chat: Chat, messages: list[Message], tools: list[Json]
    ) -> tuple[str, list[Ignored]]:
        """Runs the template, and says which options it has no use for. An effort is only advice."""
        template, options = self._template, _each_text(chat.template_options, self._quoting.apply)
        unused = options.keys() - template.options - {"enable_thinking"}
        ignored = [Ignored(f"chat_template_kwargs.{name}", _NO_SUCH_OPTION) for name in sorted(unused)]
        if chat.thinking is not None:
            options = {"enable_thinking": chat.thinking} | options
        if chat.effort and "reasoning_effort" in template.options:
            with suppress(TemplateError):  # it has other levels
                effort = {"reasoning_effort": self._quoting.apply(chat.effort.level)}
                return template.render(messages, tools, effort | options), ignored
        if chat.effort and chat.effort.level != "none":
            ignored.append(Ignored(chat.effort.param, "The model has no such level of effort."))
        return template.render(messages, tools, options), ignored


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [_each_text(item, change) for item in value]
    if hasattr(value, "items"):
        return {change(key): _each_text(item, change) for key, item in value.items()}
    return value


def _with_calls_for_tags(message: Message) -> Message:
    """Fits a message's calls to a template with tags, which wants an object and escapes nothing."""
    calls = []
    for call in message.get("tool_calls") or ():
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        arguments = {"arguments": arguments} if isinstance(arguments, str) else arguments
        calls.append({**call, "function": _each_text({"name": name, "arguments": arguments}, _inside_tags)})
    return {**message, "tool_calls": calls} if calls else message


def _inside_tags(text: str) -> str:
    return _CLOSING_TAG.sub(r"<\\", text)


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
