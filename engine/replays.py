"""Steps of one shape differ only in their inputs. Those of decoding recur, so each is recorded once."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace

from torch import Tensor
from torch.nn import functional

from engine.kernels.layout import Batch
from engine.kernels.reference import Kernels, Replay

Forward = Callable[[Tensor, Batch], Tensor]

_MOST_ROWS_OF_ONE = 12  # a lone stream with its drafts


@dataclass(frozen=True)
class _Recorded:
    embeddings: Tensor
    batch: Batch
    result: Tensor
    replay: Replay


class Replays:
    """A `forward` whose result holds until the next call. `table_width` is the most blocks of a sequence."""

    def __init__(self, forward: Forward, kernels: Kernels, table_width: int) -> None:
        self._forward = forward
        self._recorder = kernels.recorder()
        self._table_width = table_width
        self._by_size: dict[tuple[int, int], _Recorded] = {}
        self._most_rows = kernels.most_recorded_rows

    def __call__(self, embeddings: Tensor, batch: Batch) -> Tensor:
        rows, (sequences, width) = len(embeddings), batch.block_tables.shape
        recurs = rows == sequences or (sequences == 1 and rows <= _MOST_ROWS_OF_ONE)
        if not (recurs and rows <= self._most_rows and width <= self._table_width):
            return self._forward(embeddings, batch)
        if (recorded := self._by_size.get((rows, sequences))) is None:
            return self._record(embeddings, batch)
        recorded.embeddings.copy_(embeddings)
        for field in fields(Batch):
            given = getattr(batch, field.name)
            getattr(recorded.batch, field.name)[..., : given.shape[-1]] = given
        recorded.replay()
        return recorded.result

    def _record(self, embeddings: Tensor, batch: Batch) -> Tensor:
        room = self._table_width - batch.block_tables.shape[1]
        widest = replace(batch, block_tables=functional.pad(batch.block_tables, (0, room)))
        result, replay = self._recorder(lambda: self._forward(embeddings, widest))
        if replay:
            self._by_size[len(embeddings), len(batch.block_tables)] = _Recorded(
                embeddings, widest, result, replay
            )
        else:
            self._most_rows = 0
        return result
