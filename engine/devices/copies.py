"""Copies between host and device that do not make the host wait for the work that is queued."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_ALIGNMENT = 4  # of int32; Triton compiles a kernel anew for pointers that are not aligned to 16 bytes

IndexLists = Sequence[Sequence[int] | NDArray[np.integer]]


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    return _send(torch.from_numpy(np.asarray(values, _in_numpy(dtype))), device)  # torch reads lists slowly


class DeviceIndices:
    """Several lists as int32 `tensors`, uploaded in one copy."""

    def __init__(self, lists: IndexLists, device: torch.device) -> None:
        *self._starts, self._size = accumulate(
            (len(one) + -len(one) % _ALIGNMENT for one in lists), initial=0
        )
        self._whole = whole = _send(self._joined(lists), device)
        self.tensors = [whole[at : at + len(one)] for at, one in zip(self._starts, lists, strict=True)]

    def refill(self, lists: IndexLists) -> None:
        """Overwrites the tensors with lists of the same lengths."""
        self._whole.copy_(_send(self._joined(lists), self._whole.device))

    def _joined(self, lists: IndexLists) -> Tensor:
        together = np.empty(self._size, np.int32)
        for start, one in zip(self._starts, lists, strict=True):
            together[start : start + len(one)] = one
        return torch.from_numpy(together)


def upload_indices(lists: IndexLists, device: torch.device) -> list[Tensor]:
    return DeviceIndices(lists, device).tensors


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


@cache
def _in_numpy(dtype: torch.dtype) -> np.dtype[Any]:
    return np.dtype(str(dtype).removeprefix("torch."))


def _send(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
