"""Small conversations, by whose prompts a template's ways are found."""

from contextlib import suppress

from engine.text.chat import Json, Message
from engine.text.template import ChatTemplate, TemplateError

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


def shown(template: ChatTemplate, messages: list[Message], *tools: Json) -> str:
    """The prompt without its whitespace, or nothing if the template refuses."""
    with suppress(TemplateError):
        return "".join(template.render(messages, tools).split())
    return ""
