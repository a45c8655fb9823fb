"""Copies between host and device that do not make the host wait for the work that is queued."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_ALIGNMENT = 4  # of int32; Triton compiles a kernel anew for pointers that are not aligned to 16 bytes


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    return _send(torch.as_tensor(values, dtype=dtype), device)


def upload_indices(
    lists: Sequence[Sequence[int] | NDArray[np.integer]], device: torch.device
) -> list[Tensor]:
    """Uploads several lists as int32 tensors, all in one copy."""
    *starts, size = accumulate((len(one) + -len(one) % _ALIGNMENT for one in lists), initial=0)
    together = np.empty(size, np.int32)
    for start, one in zip(starts, lists, strict=True):
        together[start : start + len(one)] = one
    sent = _send(torch.from_numpy(together), device)
    return [sent[start : start + len(one)] for start, one in zip(starts, lists, strict=True)]


def download(tensors: Sequence[Tensor]) -> Callable[[], list[Any]]:
    """Queues the copies. Calling the result waits for them alone, and gives each tensor as lists."""
    copies, done = [tensor.to("cpu", non_blocking=True) for tensor in tensors], None
    if tensors[0].is_cuda:
        done = torch.cuda.current_stream().record_event()

    def wait() -> list[Any]:
        if done:
            done.synchronize()
        return [copy.tolist() for copy in copies]

    return wait


class CopyStream:
    """A stream on which other threads move cache pages while the GPU computes. A CPU needs none."""

    def __init__(self, device: torch.device) -> None:
        self.is_on_gpu = device.type == "cuda"
        if self.is_on_gpu:
            self._compute = torch.cuda.current_stream(device)
            self._own = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    @contextmanager
    def after_queued_steps(self) -> Iterator[None]:
        """Runs a block's work after the steps that are queued now, beside later ones, and waits for its end.

        A queued step may still write the pages, even those that its sequence has given up since. A later one
        gets them only after this has returned.
        """
        if not self.is_on_gpu:
            yield
            return
        self._own.wait_stream(self._compute)
        with torch.cuda.stream(self._own):
            yield
        self._own.record_event(torch.cuda.Event(blocking=True)).synchronize()  # type: ignore[no-untyped-call]


def _send(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
