"""Records a step's native calls, so that later steps of its shape need no Python and allocate nothing."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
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
        self.is_paused = False
        self._free: dict[object, list[Tensor]] = defaultdict(list)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if self.is_paused:
            return result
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
    parts: list[Replay]
    buffers: list[Tensor]  # which the recordings know only by their addresses

    def __call__(self) -> None:
        for part in self.parts:
            part()


class Recorder:
    """A step is one run of native calls, or several with a collective between each two."""

    def __init__(self, kernels: _native.Kernels) -> None:
        self._kernels = kernels
        self._watcher: _Watcher | None = None
        self._parts: list[Replay] = []

    def record(self, step: Callable[[], Tensor]) -> tuple[Tensor, Replay | None]:
        self._watcher = watcher = _Watcher()
        parts: list[Replay] = []
        self._parts = parts
        self._begin_run()
        try:
            with watcher:
                result = step()
        finally:
            self._kernels.record_into(None)
            self._watcher, self._parts = None, []
        return result, _Replay(parts, watcher.buffers) if watcher.is_all_native else None

    def call_between(self, job: Callable[[Tensor], None], x: Tensor) -> None:
        if not (watcher := self._watcher):
            job(x)
            return
        # To keep `x` itself would keep its buffer from being lent again.
        buffer = next((one for one in watcher.buffers if one.data_ptr() == x.data_ptr()), x)
        self._parts.append(partial(job, buffer))
        self._begin_run()
        watcher.is_paused = True
        job(x)
        watcher.is_paused = False

    def _begin_run(self) -> None:
        self._kernels.record_into(run := _native.Recording())
        self._parts.append(partial(self._kernels.replay, run))
