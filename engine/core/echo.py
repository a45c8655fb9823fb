"""Puts a prompt, with its logprobs, at the start of its choices."""

from collections.abc import Iterator
from functools import cache
from itertools import pairwise

from msgspec.structs import replace

from saltgate.engine.messages import Candidate, Delta, PromptLogprobs, TokenLogprobs
from saltgate.engine.text.detokenizer import Detokenizer
from saltgate.engine.text.tokenizer import Tokenizer

_MOST_BYTES_SKIPPED = 64  # in search of a token, after one that the text does not have


class Echo:
    """The echo of one prompt. A prompt that was given as `text` comes back exactly as it was.

    It `is_scored` if the engine is to send the prompt's logprobs.
    """

    def __init__(
        self, token_ids: list[int], text: str | None, tokenizer: Tokenizer, *, is_scored: bool
    ) -> None:
        self.is_scored = is_scored
        self._bytes_of = cache(tokenizer.token_bytes)
        pieces = list(map(self._bytes_of, token_ids))
        first = Candidate(token_ids[0], pieces[0], None)
        if text is not None:
            pieces = _cut_like(pieces, text.encode())
        elif tokenizer.drops_first_space:
            pieces[0] = pieces[0].removeprefix(b" ")
        self._text, self._offsets = _decoded(pieces)
        self._logprobs = [TokenLogprobs(first, [], 0)] if is_scored else []
        self._begun: set[int] = set()

    def note(self, event: PromptLogprobs) -> None:
        """Takes more of the prompt's logprobs. An engine that takes over from another sends them again."""
        self._logprobs[event.start :] = [
            TokenLogprobs.of(sample, self._bytes_of, self._offsets[index])
            for index, sample in enumerate(event.samples, event.start)
        ]

    def added_to(self, delta: Delta) -> Delta:
        """The delta as part of a choice that begins with the prompt. The first of each choice gets that."""
        logprobs = [replace(one, text_offset=len(self._text) + one.text_offset) for one in delta.logprobs]
        if delta.choice in self._begun:
            return replace(delta, logprobs=logprobs)
        self._begun.add(delta.choice)
        return replace(delta, text=self._text + delta.text, logprobs=self._logprobs + logprobs)


def _decoded(pieces: list[bytes]) -> tuple[str, list[int]]:
    """The text, and where each piece starts in it, as they would be counted in a reply."""
    decoder, texts, offsets = Detokenizer([]), [], []
    for piece in pieces:
        offsets.append(decoder.decoded_length)
        texts.append(decoder.push(piece))
    return "".join(texts) + decoder.flush(), offsets


def _cut_like(tokens: list[bytes], text: bytes) -> list[bytes]:
    """Cuts a text into a piece for each of its tokens."""
    _, *starts = _starts_in(text, tokens)
    return [text[start:stop] for start, stop in pairwise([0, *starts, len(text)])]


def _starts_in(text: bytes, tokens: list[bytes]) -> Iterator[int]:
    """Where each token starts. The tokenizer may have added tokens and spaces, or normalized characters."""
    position, is_lost = 0, False
    for token in tokens:
        if text.startswith(token, position):
            start = position
        elif text.startswith(bare := token.removeprefix(b" "), position):
            start, token = position, bare
        else:
            start = text.find(token, position, position + is_lost * _MOST_BYTES_SKIPPED + len(token))
        is_lost = start < 0
        yield position if is_lost else start
        position = position if is_lost else start + len(token)
