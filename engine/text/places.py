"""From a place in a conversation to an offset in its prompt.

A template may trim, repeat, reorder or drop text. So all that follows the place is disturbed, and the prompt
that this makes is compared with the real one.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import tokenizers

from engine.text.template import Message

_INTRUDER = "\U0010fffd"  # a character for private use, which no template takes for space


class Place(NamedTuple):
    """After so many characters of one message's content."""

    message: int
    character: int


def disturbed_after(messages: Sequence[Message], place: Place) -> list[Message]:
    marked, *later = messages[place.message :]
    return [
        *messages[: place.message],
        _intruded(marked, place.character),
        *(_intruded(one, 0) for one in later),
    ]


def common_length(one: str, other: str) -> int:
    return bisect_left(range(1, len(one) + 1), True, key=lambda length: not other.startswith(one[:length]))


def tokens_before(encoding: tokenizers.Encoding, character: int) -> int:
    """A token that spans the place is left out."""
    spans = encoding.token_to_chars
    return bisect_right(range(len(encoding)), character, key=lambda token: (spans(token) or (0, 0))[1])


def _intruded(message: Message, character: int) -> Message:
    content = message["content"]
    return {**message, "content": content[:character] + _INTRUDER + content[character:]}
