"""Records each shape of step once, as a CUDA graph or a list of native calls, and replays it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from saltgate.engine.devices.copies import DeviceIndices
from saltgate.engine.kernels.reference.kernels import Kernels, Replay
from saltgate.engine.models.decoder import Batches
from saltgate.engine.runtime.shapes import StepShape, padded, padded_shapes
from saltgate.engine.runtime.spans import StepIndices

_MOST_ROWS_OF_ONE = 12  # a lone stream with its drafts


@dataclass(frozen=True)
class _Recorded:
    embeddings: Tensor
    indices: DeviceIndices
    result: Tensor
    replay: Replay


class GraphRunner:
    """Runs or replays `forward`, whose result lasts until the next call. `batches` only arranges tensors.

    Kernels that take padding record padded shapes, all at start. Others record exact ones as they come.
    """

    def __init__(
        self,
        forward: Callable[[Tensor, Batches], Tensor],
        batches: Callable[[list[Tensor]], Batches],
        kernels: Kernels,
        most_sequences: int,
    ) -> None:
        self._forward = forward
        self._batches = batches
        self._recorder = kernels.recorder()
        self._pads = kernels.pads_steps
        self._most_rows = kernels.most_recorded_rows
        self._most_sequences = most_sequences
        self._by_size: dict[StepShape, _Recorded] = {}

    def shapes_to_record(self, token_budget: int) -> Iterator[StepShape]:
        """Yields the shapes to record at start, unless the model turns out to allow no recording."""
        for shape in padded_shapes(min(token_budget, self._most_rows), self._most_sequences):
            if self._pads and self._most_rows:
                yield shape

    def recorded_shape(self, step: StepShape) -> StepShape | None:
        """The shape of the recording that serves a step, if it is to have one."""
        if self._pads:
            return shape if (shape := padded(step, self._most_sequences)) in self._by_size else None
        recurs = step.tokens == step.sequences or (step.sequences == 1 and step.tokens <= _MOST_ROWS_OF_ONE)
        return step if recurs and step.tokens <= self._most_rows else None

    def __call__(self, embeddings: Tensor, step: StepIndices) -> Tensor:
        if step.is_recorded and (recorded := self._by_size.get(step.shape)):
            recorded.embeddings.copy_(embeddings)
            recorded.indices.refill(step.lists)
            recorded.replay()
            return recorded.result
        indices = DeviceIndices(step.lists, embeddings.device)
        forward = partial(self._forward, embeddings, self._batches(indices.tensors))
        result, replay = self._recorder(forward) if step.is_recorded else (forward(), None)
        if replay:
            self._by_size[step.shape] = _Recorded(embeddings, indices, result, replay)
        elif step.is_recorded:
            self._most_rows = 0
        return result
