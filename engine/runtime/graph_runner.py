"""Records each shape of decode step once, as a CUDA graph or a list of native calls, and replays it."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from saltgate.engine.kernels.reference.kernels import Kernels, Replay

Forward = Callable[[Tensor, list[Tensor]], Tensor]
"""A forward pass, from embeddings and indices. Indices with two dimensions are block tables."""

_MOST_ROWS_OF_ONE = 12  # a lone stream with its drafts


@dataclass(frozen=True)
class _Recorded:
    embeddings: Tensor
    indices: list[Tensor]
    result: Tensor
    replay: Replay


class GraphRunner:
    """Runs or replays `forward`, whose result lasts until the next call. Tables pad to `table_width`."""

    def __init__(self, forward: Forward, kernels: Kernels, table_width: int) -> None:
        self._forward = forward
        self._recorder = kernels.recorder()
        self._table_width = table_width
        self._by_size: dict[tuple[int, int], _Recorded] = {}
        self._most_rows = kernels.most_recorded_rows

    def __call__(self, embeddings: Tensor, indices: list[Tensor], sequences: int) -> Tensor:
        rows, width = len(embeddings), max(one.shape[1] for one in indices if one.dim() == 2)
        recurs = rows == sequences or (sequences == 1 and rows <= _MOST_ROWS_OF_ONE)
        if not (recurs and rows <= self._most_rows and width <= self._table_width):
            return self._forward(embeddings, indices)
        if (recorded := self._by_size.get((rows, sequences))) is None:
            return self._record(embeddings, indices, sequences)
        recorded.embeddings.copy_(embeddings)
        for kept, given in zip(recorded.indices, indices, strict=True):
            kept[..., : given.shape[-1]] = given
        recorded.replay()
        return recorded.result

    def _record(self, embeddings: Tensor, indices: list[Tensor], sequences: int) -> Tensor:
        widest = [
            functional.pad(one, (0, self._table_width - one.shape[1])) if one.dim() == 2 else one
            for one in indices
        ]
        result, replay = self._recorder(lambda: self._forward(embeddings, widest))
        if replay:
            self._by_size[len(embeddings), sequences] = _Recorded(embeddings, widest, result, replay)
        else:
            self._most_rows = 0
        return result
