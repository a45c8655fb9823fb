"""Tokens with their log probabilities."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct


class Sample(NamedTuple):
    """A token with, if they were asked for, its logprob and the likeliest tokens in its place."""

    token_id: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()


class Candidate(Struct, frozen=True):
    """A token, its raw bytes (which may be part of a character) and its log probability.

    The first token of an echoed prompt follows nothing, so it has no log probability.
    """

    token_id: int
    raw: bytes
    logprob: float | None


class TokenLogprobs(Struct, frozen=True):
    chosen: Candidate
    top: list[Candidate]
    text_offset: int

    @staticmethod
    def of(sample: Sample, bytes_of: Callable[[int], bytes], text_offset: int) -> "TokenLogprobs":
        top = [Candidate(token_id, bytes_of(token_id), logprob) for token_id, logprob in sample.top_logprobs]
        return TokenLogprobs(
            Candidate(sample.token_id, bytes_of(sample.token_id), sample.logprob), top, text_offset
        )
