"""Small conversations that are rendered to find out how a chat template behaves."""

from contextlib import suppress
from itertools import product

from saltgate.engine.text.chat import Json, Message
from saltgate.engine.text.layout import CALL_ID, END_ARGUMENTS, END_KEY, END_VALUE, KEY, CallFormat
from saltgate.engine.text.template import ChatTemplate, TemplateError

ID = "probe0001"
TOOL: Json = {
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
SYSTEM: Message = {"role": "system", "content": "probe_system"}
USER: Message = {"role": "user", "content": "Hello"}
ASSISTANT: Message = {"role": "assistant", "content": "Hi"}


def exchange(*call_ids: str) -> list[Message]:
    """A question, a turn of calls, and their results."""
    function = {"name": "probe_call", "arguments": {"probe_key": 1}}
    calls = [{"id": one, "type": "function", "function": function} for one in call_ids]
    result = {"role": "tool", "content": "probe_result", "name": "probe_call"}
    return [
        USER,
        {"role": "assistant", "content": "", "tool_calls": calls},
        *(result | {"tool_call_id": one} for one in call_ids),
    ]


def spellings_of_call(calls: CallFormat) -> list[str]:
    """The call of `exchange` in each spelling of a format, without whitespace."""
    trigger = calls.trigger if calls.needs_trigger else ""
    arguments = f"{KEY}probe_key{END_KEY}1{END_VALUE}{END_ARGUMENTS}" if calls.has_tags else '{"probe_key":1}'
    pieces = product([trigger], calls.openings, calls.heads_for("probe_call"), [arguments], calls.tails)
    return ["".join(("".join(one) + calls.closing).replace(CALL_ID, ID).split()) for one in pieces]


def shown(template: ChatTemplate, messages: list[Message], *tools: Json) -> str:
    """The prompt without its whitespace, or nothing if the template refuses."""
    with suppress(TemplateError):
        return "".join(template.render(messages, tools).split())
    return ""
