"""From a place in a conversation to an offset in its prompt.

A template may trim, repeat, reorder or drop text. So all that follows the place is disturbed, and the prompt
that this makes is compared with the real one.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, replace

import tokenizers

from engine.text.chat import Chat, Json, Message, Tool

_INTRUDER = "\U0010fffd"  # a character for private use, which no template takes for space
_INTRUDING_TOOL = Tool(_INTRUDER, _INTRUDER, {"type": "object", "properties": {}}, False, "")


@dataclass(frozen=True)
class Place:
    """After so many characters of one message's content, and so many of its tool calls."""

    message: int
    character: int
    calls: int = 0


@dataclass(frozen=True)
class ToolPlace:
    """After so many tools, and all that the template puts before them."""

    tools: int


def disturbed_after(chat: Chat, place: Place | ToolPlace) -> Chat:
    if isinstance(place, ToolPlace):
        return replace(chat, tools=[*chat.tools[: place.tools], _INTRUDING_TOOL])
    marked, *later = chat.messages[place.message :]
    # Many templates put the tools right after the system text, and a marker there is meant to cover them.
    ends_system = (place.message, marked["role"], place.character) == (0, "system", len(marked["content"]))
    keeps_text = place.calls or (chat.tools and ends_system)
    return replace(
        chat,
        messages=[
            *chat.messages[: place.message],
            _intruded(marked, None if keeps_text else place.character, place.calls),
            *(_intruded_throughout(one) for one in later),
        ],
    )


def common_length(one: str, other: str) -> int:
    return bisect_left(range(1, len(one) + 1), True, key=lambda length: not other.startswith(one[:length]))


def tokens_before(encoding: tokenizers.Encoding, character: int) -> int:
    """A token that spans the place is left out."""
    spans = encoding.token_to_chars
    return bisect_right(range(len(encoding)), character, key=lambda token: (spans(token) or (0, 0))[1])


def _intruded(message: Message, character: int | None, kept_calls: int) -> Message:
    changed: Json = {}
    if character is not None:
        changed["content"] = message["content"][:character] + _INTRUDER + message["content"][character:]
    if calls := message.get("tool_calls"):
        renamed = [{**call, "function": {**call["function"], "name": _INTRUDER}} for call in calls]
        changed["tool_calls"] = calls[:kept_calls] + renamed[kept_calls:]
    return {**message, **changed}


def _intruded_throughout(message: Message) -> Message:
    reasoning = {"reasoning_content": _INTRUDER} if message.get("reasoning_content") else {}
    return _intruded({**message, **reasoning}, 0, 0)
