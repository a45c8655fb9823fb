"""The stored form of a transcript, which has a bounded size."""

from collections.abc import Iterable, Sequence

import msgspec
from msgspec.structs import replace

from saltgate.billing.content.transcripts.schemas import Content, Passage

MOST_CHARACTERS = 200_000  # of the prompt, and of the reply

_CHARACTERS_A_PASSAGE = 50  # beside its text, so that empty ones are bounded too

_encoder = msgspec.msgpack.Encoder()
_decoder = msgspec.msgpack.Decoder(Content)


def encode(prompt: Sequence[Passage], reply: Sequence[Passage]) -> bytes:
    return _encoder.encode(Content(shortened(prompt), shortened(reply)))


def decode(content: bytes) -> Content:
    return _decoder.decode(content)


def shortened(passages: Sequence[Passage]) -> list[Passage]:
    """The passages, less their middle if they are too long. Instructions come first and the question last."""
    if sum(map(_length, passages)) <= MOST_CHARACTERS:
        return list(passages)
    start, end = _half(passages, from_the_end=False), _half(reversed(passages), from_the_end=True)
    return [*start, Passage("omitted", ""), *reversed(end)]


def _half(passages: Iterable[Passage], *, from_the_end: bool) -> list[Passage]:
    kept, room = [], MOST_CHARACTERS // 2
    for passage in passages:
        if (room := room - _length(passage)) < 0:
            if text := passage.text[-room:] if from_the_end else passage.text[:room]:
                kept.append(replace(passage, text=text))
            break
        kept.append(passage)
    return kept


def _length(passage: Passage) -> int:
    labels = len(passage.role or "") + len(passage.name or "") + len(passage.call_id or "")
    return _CHARACTERS_A_PASSAGE + labels + len(passage.text)
