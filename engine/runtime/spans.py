"""From the sequences of a step to the indices that the kernels take."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, islice
from typing import NamedTuple

from torch import Tensor

from saltgate.engine.cache.kinds import CacheKind
from saltgate.engine.kernels.layout import AttentionBatch, StateBatch
from saltgate.engine.models.decoder import Batches
from saltgate.engine.scheduler.images import SequenceImages


class TokenSpan(NamedTuple):
    """A sequence's tokens and pages, and the part to compute.

    Without `window_blocks`, layers with a window use `blocks` too. `states` are pages by offset.
    """

    tokens: list[int]
    blocks: list[int]
    start: int
    stop: int
    last_draw: int | None = None  # its one token is not in `tokens` yet, but this one of the last step's
    window_blocks: list[int] | None = None
    states: Mapping[int, int] = {}
    images: SequenceImages | None = None


def index_lists(
    spans: Sequence[TokenSpan], kinds: Iterable[CacheKind], block_size: int
) -> Iterator[list[int]]:
    """Yields positions, query starts and lengths, then for each kind a list by token and one by sequence."""
    yield [at for span in spans for at in range(span.start, span.stop)]
    yield list(accumulate((span.stop - span.start for span in spans), initial=0))
    yield [span.stop for span in spans]
    for kind in kinds:
        if kind == "state":
            yield [span.states.get(at + 1, -1) for span in spans for at in range(span.start, span.stop)]
            yield [span.states[span.start] if span.start else -1 for span in spans]
        else:
            tables = [(kind == "window" and span.window_blocks) or span.blocks for span in spans]
            yield from _slots_and_tables(spans, tables, block_size)


def shaped(indices: list[Tensor], kinds: Iterable[CacheKind]) -> list[Tensor]:
    """Gives each block table among the uploaded `index_lists` a row for each sequence."""
    for place, kind in enumerate(kinds):
        if kind != "state":
            indices[4 + 2 * place] = indices[4 + 2 * place].view(len(indices[2]), -1)
    return indices


def batches_of(
    indices: Sequence[Tensor], kinds: Sequence[CacheKind], *, has_grid_positions: bool = False
) -> Batches:
    """The batches for uploaded `index_lists`, which any `position_lists` for images follow."""
    remaining, batches = iter(indices), Batches()
    positions, starts, lengths = islice(remaining, 3)
    for_images = iter(indices[3 + 2 * len(kinds) :])
    rope, visible = next(for_images) if has_grid_positions else None, next(for_images, None)
    if rope is not None and len(rope) > len(positions):
        rope = rope.view(3, -1)
    for kind in kinds:
        by_token, by_sequence = islice(remaining, 2)
        if kind == "state":
            batches[kind] = StateBatch(starts, by_sequence, by_token)
        else:
            batches[kind] = AttentionBatch(positions, by_token, starts, lengths, by_sequence, rope, visible)
    return batches


def _slots_and_tables(
    spans: Sequence[TokenSpan], tables: list[list[int]], size: int
) -> tuple[list[int], list[int]]:
    slots: list[int] = []
    padded: list[int] = []
    width = max(map(len, tables))
    for span, blocks in zip(spans, tables, strict=True):
        slots += [blocks[at // size] * size + at % size for at in range(span.start, span.stop)]
        padded += blocks
        padded += [0] * (width - len(blocks))
    return slots, padded
