"""Small conversations that are rendered to find out how a chat template behaves."""

import json
import re
from contextlib import suppress
from itertools import product

from saltgate.engine.text.chat import Json, Message
from saltgate.engine.text.layout import CallFormat
from saltgate.engine.text.patterns import pattern_of
from saltgate.engine.text.template import ChatTemplate, TemplateError

ID = "probe0001"
SYSTEM: Message = {"role": "system", "content": "probe_system"}
USER: Message = {"role": "user", "content": "Hello"}
ASSISTANT: Message = {"role": "assistant", "content": "Hi"}


def tool(description: str = "probe_description", **keywords: object) -> Json:
    """A tool with one parameter, which has those `keywords` too."""
    schema = {"type": "integer", "description": "A key.", **keywords}
    parameters = {"type": "object", "properties": {"probe_key": schema}}
    described = {"description": description} if description else {}
    return {"type": "function", "function": {"name": "probe_tool", **described, "parameters": parameters}}


TOOL = tool()


def exchange(*call_ids: str, as_text: bool = False, **fields: object) -> list[Message]:
    """A question, a turn of calls that has those `fields` too, and their results."""
    arguments = {"probe_key": 1}
    function = {"name": "probe_call", "arguments": json.dumps(arguments) if as_text else arguments}
    calls = [{"id": one, "type": "function", "function": function} for one in call_ids]
    result = {"role": "tool", "content": "probe_result", "name": "probe_call"}
    return [
        USER,
        {"role": "assistant", "content": "", "tool_calls": calls, **fields},
        *(result | {"tool_call_id": one} for one in call_ids),
    ]


def two_rounds(call_id: str, *, as_text: bool, content: str = "") -> list[Message]:
    """Two exchanges with an answer between them. Some templates get only one of them right."""
    one = exchange(call_id, as_text=as_text, content=content)
    return [*one, ASSISTANT, *one]


def id_for(calls: CallFormat) -> str:
    return calls.call_id.format(name="probe_call", index=0) or ID


def count_calls(calls: CallFormat, prompt: str, *, exactly: bool) -> int:
    """How often the call of `exchange` is in a prompt, in any spelling of a format."""
    trigger = calls.trigger if calls.needs_trigger else ""
    arguments = calls.notation.write("probe_key", "1")
    pieces = product([trigger], calls.openings, calls.heads_for("probe_call"), [arguments], calls.tails)
    clean = str if exactly else _without_space
    spellings = tuple(clean("".join(one) + calls.closing) for one in pieces)
    return len(re.findall(pattern_of(spellings), clean(prompt)))


def rendered(template: ChatTemplate, messages: list[Message], *tools: Json, **options: object) -> str:
    """The prompt, or nothing if the template refuses."""
    with suppress(TemplateError):
        return template.render(messages, tools, options)
    return ""


def shown(template: ChatTemplate, messages: list[Message], *tools: Json) -> str:
    """The prompt without its whitespace, or nothing if the template refuses."""
    return _without_space(rendered(template, messages, *tools))


def _without_space(text: str) -> str:
    return "".join(text.split())
