"""The sizes that steps are padded to, so that a few recordings serve them all."""

from typing import NamedTuple

_FEW_SEQUENCES = 8  # a chunk or some drafts beside few streams should not pay for many empty ones
_SMALLEST_TILE = 16


class StepShape(NamedTuple):
    tokens: int
    sequences: int


def padded_tokens(tokens: int) -> int:
    """A power of two up to 16, and then a multiple of 16 that is at most a quarter more, or 15 more."""
    if tokens <= _SMALLEST_TILE:
        return 1 << (tokens - 1).bit_length()
    unit = max(_SMALLEST_TILE, 1 << (tokens - 1).bit_length() - 3)
    return -(-tokens // unit) * unit


def padded(shape: StepShape, most_sequences: int) -> StepShape:
    tokens = padded_tokens(shape.tokens)
    few = _FEW_SEQUENCES if shape.sequences <= _FEW_SEQUENCES else tokens
    return StepShape(tokens, min(tokens, few, most_sequences))


def padded_shapes(most_tokens: int, most_sequences: int) -> list[StepShape]:
    """All that steps within these limits are padded to. The largest is first, so the rest fit its memory."""
    sizes = set(map(padded_tokens, range(1, most_tokens + 1)))
    extremes = (StepShape(size, count) for size in sizes for count in (1, min(size, most_sequences)))
    return sorted({padded(shape, most_sequences) for shape in extremes}, reverse=True)
