"""Memory for the C++ kernels: checked pointers to tensors, and the pages that weights and KV lie in."""

import math
import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
import torch
from torch import Tensor

from saltgate.engine.kernels.cpu.copies import Copy, background_copies
from saltgate.engine.kernels.layout import NodeThreads

_HUGE_PAGE_BYTES = 2 * 2**20
_REGION_BYTES = 64 * 2**20
_ALIGNMENT = 64
_LEAST_SHARE_IN_HUGE_PAGES = 4 * _HUGE_PAGE_BYTES  # each lies whole on one node, so a share must span several


def address(tensor: Tensor, dtype: torch.dtype = torch.float32) -> int:
    if tensor.dtype is not dtype or not tensor.is_contiguous():
        raise TypeError(f"the C++ kernels need a contiguous {dtype} tensor here")
    return tensor.data_ptr()


def huge_empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return _region(math.prod(shape) * dtype.itemsize, "MADV_HUGEPAGE").view(dtype).view(shape)


class HugePages:
    """Holds matrices in huge pages, with each panel on the NUMA node of the threads that begin with it.

    Decoding reads each weight once, and small pages would cost a TLB miss every 4 kB.
    """

    def __init__(self, threads: int, nodes: Sequence[NodeThreads]) -> None:
        self._threads, self._nodes = threads, nodes
        self._huge, self._small = _Arena("MADV_HUGEPAGE"), _Arena("MADV_NOHUGEPAGE")
        self._copy: Copy = np.copyto

    @contextmanager
    def copying_in_background(self) -> Iterator[None]:
        """Within it, `copy_of` returns before its result is filled. All are filled when it ends."""
        with background_copies(self._threads) as self._copy:
            try:
                yield
            finally:
                self._copy = np.copyto

    def copy_of(self, panels: Tensor) -> Tensor:
        size = panels.nbytes
        arena = self._huge if size >= len(self._nodes) * _LEAST_SHARE_IN_HUGE_PAGES else self._small
        own = arena.take(size)
        self._place(own.view(len(panels), -1))
        own = own.view(panels.dtype).view(panels.shape)
        self._copy(own.numpy(), panels.numpy())
        return own

    def _place(self, panels: Tensor) -> None:
        """Shares out the panels as `ThreadPool::node_share` does."""
        stop, border = len(panels), self._threads
        for node in reversed(self._nodes):
            border -= node.threads
            start = -(-len(panels) * border // self._threads)
            _touch_from(node.cpus, panels[start:stop])
            stop = start


def _touch_from(cpus: frozenset[int], memory: Tensor) -> None:
    """A page goes to the node that first writes it. Unlike `mbind`, this works in any container."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        memory.numpy().reshape(-1)[:: mmap.PAGESIZE] = 0  # torch would write from its other threads
    finally:
        os.sched_setaffinity(0, allowed)


class _Arena:
    """Hands out parts of large regions, since most tensors are too small to fill a huge page."""

    def __init__(self, advice: str) -> None:
        self._advice = advice
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        if size > len(self._rest):
            self._rest = _region(max(size, _REGION_BYTES), self._advice)
        own, self._rest = self._rest[:size], self._rest[size + -size % _ALIGNMENT :]
        return own


def _region(size: int, advice: str) -> Tensor:
    """Bytes that start where a huge page would. They take no memory until they are written."""
    memory = mmap.mmap(-1, size + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    with torch.inference_mode(False):  # or it could be written only in that mode
        whole = torch.frombuffer(memory, dtype=torch.uint8)
        start = -whole.data_ptr() % _HUGE_PAGE_BYTES
        with suppress(AttributeError, OSError):  # only Linux has huge pages, and it may be built without
            memory.madvise(getattr(mmap, advice), start, size)
        return whole[start : start + size]
