"""Records a step's native calls, so that later steps of its shape need no Python and allocate nothing."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from saltgate.engine.kernels.cpu import _native
from saltgate.engine.kernels.reference.kernels import Replay

_ALLOCATING = {"new_empty", "empty_like"}
_LOOKING = {"__get__", "__len__", "data_ptr", "is_contiguous"}


class _BufferTracker(TorchFunctionMode):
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
        weakref.finalize(view := buffer.view_as(buffer), free.append, buffer)
        return view


@dataclass(frozen=True)
class _Replay:
    parts: list[Replay]
    buffers: list[Tensor]  # which the recordings know only by their addresses

    def __call__(self) -> None:
        for part in self.parts:
            part()


class Recorder:
    """Records a step as one run of native calls, or as several with a collective between each two."""

    def __init__(self, kernels: _native.Kernels) -> None:
        self._kernels = kernels
        self._tracker: _BufferTracker | None = None
        self._parts: list[Replay] = []

    def record(self, step: Callable[[], Tensor]) -> tuple[Tensor, Replay | None]:
        self._tracker = tracker = _BufferTracker()
        parts: list[Replay] = []
        self._parts = parts
        self._begin_run()
        try:
            with tracker:
                result = step()
        finally:
            self._kernels.record_into(None)
            self._tracker, self._parts = None, []
        return result, _Replay(parts, tracker.buffers) if tracker.is_all_native else None

    def call_between(self, job: Callable[[Tensor], None], x: Tensor) -> None:
        if not (tracker := self._tracker):
            job(x)
            return
        # To keep `x` itself would keep its buffer from being reused.
        buffer = next((one for one in tracker.buffers if one.data_ptr() == x.data_ptr()), x)
        self._parts.append(partial(job, buffer))
        self._begin_run()
        tracker.is_paused = True
        job(x)
        tracker.is_paused = False

    def _begin_run(self) -> None:
        self._kernels.record_into(run := _native.Recording())
        self._parts.append(partial(self._kernels.replay, run))
