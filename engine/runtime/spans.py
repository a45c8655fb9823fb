"""From the sequences of a step to the indices that the kernels take."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from msgspec import Struct
from torch import Tensor

from saltgate.engine.cache.kinds import CacheKind
from saltgate.engine.kernels.layout import AttentionBatch, StateBatch
from saltgate.engine.models.decoder import Batches
from saltgate.engine.runtime.block_tables import TableChanges
from saltgate.engine.runtime.shapes import StepShape
from saltgate.engine.scheduler.images import SequenceImages


class TokenSpan(NamedTuple):
    """A sequence's tokens and pages, and the part to compute, which may reach into the `drafts` after them.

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
    drafts: Sequence[int] = ()

    def between(self, start: int, stop: int) -> list[int]:
        """A slice of its tokens and drafts."""
        known = len(self.tokens)
        return [*self.tokens[start:stop], *self.drafts[max(0, start - known) : max(0, stop - known)]]

    def table(self, kind: CacheKind) -> list[int]:
        return (kind == "window" and self.window_blocks) or self.blocks


class StepIndices(Struct):
    """All that a rank needs for a step besides its embeddings."""

    lists: list[list[int]]  # `index_lists`, which any `position_lists` for images follow
    tables: TableChanges | None
    is_recorded: bool

    @property
    def shape(self) -> StepShape:
        return StepShape(len(self.lists[0]), len(self.lists[2]))


def filled(values: list[int], length: int, padding: int) -> list[int]:
    return values + [padding] * (length - len(values))


def index_lists(
    spans: Sequence[TokenSpan], shape: StepShape, kinds: Iterable[CacheKind], block_size: int
) -> Iterator[list[int]]:
    """Yields positions, query starts and lengths, then for each kind its slots, or its targets and sources.

    They are padded to `shape` with empty sequences, and with tokens that are stored nowhere.
    """
    tokens, sequences = shape
    starts = list(accumulate((span.stop - span.start for span in spans), initial=0))
    yield filled([at for span in spans for at in range(span.start, span.stop)], tokens, 0)
    yield filled(starts, sequences + 1, starts[-1])
    yield filled([span.stop for span in spans], sequences, 0)
    for kind in kinds:
        if kind == "state":
            targets = [span.states.get(at + 1, -1) for span in spans for at in range(span.start, span.stop)]
            yield filled(targets, tokens, -1)
            yield filled([span.states[span.start] if span.start else -1 for span in spans], sequences, -1)
        else:
            yield filled([slot for span in spans for slot in slots_of(span, kind, block_size)], tokens, -1)


def batches_of(
    indices: Sequence[Tensor],
    kinds: Sequence[CacheKind],
    tables: Sequence[Tensor],
    *,
    has_grid_positions: bool,
) -> Batches:
    """The batches for a step's uploaded lists. Each kind that has blocks has its `tables`."""
    positions, starts, lengths, *others = indices
    remaining, tables_left, batches = iter(others), iter(tables), Batches()
    for_images = iter(others[len(kinds) + ("state" in kinds) :])
    rope, visible = next(for_images) if has_grid_positions else None, next(for_images, None)
    if rope is not None and len(rope) > len(positions):
        rope = rope.view(3, -1)
    for kind in kinds:
        by_token = next(remaining)
        if kind == "state":
            batches[kind] = StateBatch(starts, next(remaining), by_token)
        else:
            own = next(tables_left)[: len(lengths)]
            batches[kind] = AttentionBatch(positions, by_token, starts, lengths, own, rope, visible)
    return batches


def slots_of(span: TokenSpan, kind: CacheKind, size: int) -> list[int]:
    blocks = span.table(kind)
    return [blocks[at // size] * size + at % size for at in range(span.start, span.stop)]
