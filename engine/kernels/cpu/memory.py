"""Memory for the C++ kernels: checked pointers to tensors, and huge pages for weights."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

_REGION_BYTES = 64 * 2**20
_ALIGNMENT = 64


def address(tensor: Tensor, dtype: torch.dtype = torch.float32) -> int:
    if tensor.dtype is not dtype or not tensor.is_contiguous():
        raise TypeError(f"the C++ kernels need a contiguous {dtype} tensor here")
    return tensor.data_ptr()


class HugePages:
    """Copies tensors into regions of huge pages, which they share, since most are too small to fill one.

    Decoding reads each weight once, and small pages would cost a TLB miss every 4 kB.
    """

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def copy_of(self, tensor: Tensor) -> Tensor:
        size = tensor.nbytes
        if size > len(self._rest):
            self._rest = _region(max(size, _REGION_BYTES))
        own, self._rest = self._rest[:size], self._rest[size + -size % _ALIGNMENT :]
        return own.view(tensor.dtype).view(tensor.shape).copy_(tensor)


def _region(size: int) -> Tensor:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # only Linux has them, and it may be built without
        memory.madvise(mmap.MADV_HUGEPAGE)
    with torch.inference_mode(False):  # or it could be written only in that mode
        return torch.frombuffer(memory, dtype=torch.uint8)
