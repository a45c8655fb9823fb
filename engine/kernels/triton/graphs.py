from collections.abc import Callable

import torch
from torch import Tensor

from engine.kernels.reference import Replay


class Graphs:
    """Records steps as CUDA graphs, which share their memory.

    `waits` counts the times that the host has read from the device. A step that does so cannot be recorded.
    """

    def __init__(self, waits: Callable[[], int]) -> None:
        self._waits = waits
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def record(self, step: Callable[[], Tensor]) -> tuple[Tensor, Replay | None]:
        waits = self._waits()
        first = step()  # it compiles what is missing, which a recording must not
        if self._waits() > waits:
            return first, None
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            # Other threads go on moving cache blocks meanwhile.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                result = step()
            finally:
                graph.capture_end()
        return result.copy_(first), graph.replay
