"""From a position in a conversation to an offset in its prompt.

A template may trim, repeat, reorder or drop text. So all that follows the position is perturbed, and the
prompt that this makes is compared with the real one.
"""

from dataclasses import dataclass, replace

from saltgate.engine.text.chat import Chat, Json, Message, Tool

# A control character that no template takes for space. A wider one would widen the whole prompt's string.
_SENTINEL = "\x9e"
_SENTINEL_TOOL = Tool(_SENTINEL, _SENTINEL, {"type": "object", "properties": {}}, False, "")


@dataclass(frozen=True)
class MessagePosition:
    """The point after so many characters of one message's content, and so many of its tool calls."""

    message: int
    character: int
    calls: int = 0


@dataclass(frozen=True)
class ToolPosition:
    """The point after so many tools, and after all that the template puts before them."""

    tools: int


def perturbed_after(chat: Chat, point: MessagePosition | ToolPosition) -> Chat:
    if isinstance(point, ToolPosition):
        return replace(chat, tools=[*chat.tools[: point.tools], _SENTINEL_TOOL])
    marked, *later = chat.messages[point.message :]
    # Many templates put the tools right after the system text, and a marker there is meant to cover them.
    ends_system = (point.message, marked["role"], point.character) == (0, "system", len(marked["content"]))
    keeps_text = point.calls or (chat.tools and ends_system)
    cut = _perturbed(marked, None if keeps_text else point.character, point.calls)
    return replace(chat, messages=[*chat.messages[: point.message], cut, *map(_perturbed_throughout, later)])


def common_length(one: str, other: str) -> int:
    same, most = 0, min(len(one), len(other))
    while same < most:
        middle = (same + most + 1) // 2
        same, most = (middle, most) if other.startswith(one[same:middle], same) else (same, middle - 1)
    return same


def _perturbed(message: Message, character: int | None, kept_calls: int) -> Message:
    changed: Json = {}
    if character is not None:
        changed["content"] = message["content"][:character] + _SENTINEL + message["content"][character:]
    if calls := message.get("tool_calls"):
        renamed = [{**call, "function": {**call["function"], "name": _SENTINEL}} for call in calls]
        changed["tool_calls"] = calls[:kept_calls] + renamed[kept_calls:]
    return {**message, **changed}


def _perturbed_throughout(message: Message) -> Message:
    reasoning = {"reasoning_content": _SENTINEL} if message.get("reasoning_content") else {}
    return _perturbed({**message, **reasoning}, 0, 0)
