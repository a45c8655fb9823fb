"""Records a step's native calls, so that later steps of its shape need no Python and allocate nothing."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from engine.kernels.cpu import _native
from engine.kernels.reference import Replay

_ALLOCATING = {"new_empty", "empty_like"}
_LOOKING = {"__get__", "__len__", "data_ptr", "is_contiguous"}


class _Watcher(TorchFunctionMode):
    """Keeps every tensor that the step makes, and hands one out again once the step has let go of it."""

    def __init__(self) -> None:
        super().__init__()
        self.buffers: list[Tensor] = []
        self.is_all_native = True
        self._free: dict[object, list[Tensor]] = defaultdict(list)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func.__name__ not in _ALLOCATING:
            self.is_all_native &= func.__name__ in _LOOKING  # torch's own work would not be done again
            return result
        if not (free := self._free[result.shape, result.dtype]):
            self.buffers.append(result)
        buffer = free.pop() if free else result
        weakref.finalize(lent := buffer.view_as(buffer), free.append, buffer)
        return lent


@dataclass(frozen=True)
class _Replay:
    kernels: _native.Kernels
    recording: _native.Recording
    buffers: list[Tensor]  # which the recording knows only by their addresses

    def __call__(self) -> None:
        self.kernels.replay(self.recording)


def record(kernels: _native.Kernels, step: Callable[[], Tensor]) -> tuple[Tensor, Replay | None]:
    kernels.record_into(recording := _native.Recording())
    try:
        with _Watcher() as watcher:
            result = step()
    finally:
        kernels.record_into(None)
    return result, _Replay(kernels, recording, watcher.buffers) if watcher.is_all_native else None
