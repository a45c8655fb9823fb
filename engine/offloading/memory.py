"""Where offloaded weights lie: in pinned host memory for a GPU, and in a mapped file for a CPU."""

import mmap
import sys
import tempfile
import weakref
from abc import ABC, abstractmethod
from pathlib import Path

import torch
from torch import Tensor

from saltgate.engine.cache.files import make_private_folder
from saltgate.engine.errors import ModelError

_ALIGNMENT = 512  # as on a GPU, so that kernels may load as widely from either side
_REGION_BYTES = 2**30


class OffloadMemory(ABC):
    """Holds tensors on the device or off it. Kernels can read them in either place."""

    name: str  # of the place off the device

    @abstractmethod
    def hold(self, values: Tensor, *, is_resident: bool) -> Tensor:
        """A contiguous tensor that equals `values`."""

    @abstractmethod
    def swap(self, evicted: Tensor, fetched: Tensor) -> None:
        """Between two steps, makes one tensor resident in place of another of its shape. It never waits."""


class PinnedMemory(OffloadMemory):
    """Host memory that a GPU reads in place. A tensor is on one side only, so this takes just `size`."""

    name = "pinned RAM"

    def __init__(self, size: int, device: torch.device) -> None:
        self._is_pinned = device.type == "cuda"
        self._to_come = size
        self._rest = torch.empty(0, dtype=torch.uint8)

    def hold(self, values: Tensor, *, is_resident: bool) -> Tensor:
        if is_resident:
            return values.contiguous()
        if (size := values.nbytes) > len(self._rest):
            # Torch rounds pinned memory up to a power of two, so tensors share regions of such sizes.
            wanted = max(size, min(self._to_come // 2, 4 * _REGION_BYTES))
            region = 1 << (wanted - 1).bit_length()
            self._rest = torch.empty(region, dtype=torch.uint8, pin_memory=self._is_pinned)
        own, self._rest = self._rest[:size], self._rest[size + -size % _ALIGNMENT :]
        self._to_come -= size
        return own.view(values.dtype).view(values.shape).copy_(values)

    def swap(self, evicted: Tensor, fetched: Tensor) -> None:
        # The copies are queued behind the steps that still read the old places.
        on_device, on_host, leaving = evicted.data, fetched.data, evicted.clone()
        on_device.copy_(on_host, non_blocking=True)
        on_host.copy_(leaving, non_blocking=True)
        evicted.data, fetched.data = on_host, on_device


class MappedMemory(OffloadMemory):
    """A private mapping of a file without a name, whose pages the system can drop and read again.

    Writing to a page of it makes a copy in the process's own memory, and discarding that copy brings the
    file's page back. So a tensor becomes resident, and ceases to be, without a change of its address.
    """

    name = "a mapped file"

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            make_private_folder(folder)
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        except OSError as error:
            raise self._failure(error) from error
        weakref.finalize(self, self._file.close)
        self._region: mmap.mmap
        self._region_start = self._region_stop = self._end = 0  # in the file
        self._places: dict[int, tuple[mmap.mmap, int]] = {}  # by address

    def hold(self, values: Tensor, *, is_resident: bool) -> Tensor:
        size = values.nbytes
        try:
            if self._end + size > self._region_stop:
                self._map_region(max(_in_whole_pages(size), _REGION_BYTES))
            # Not through the mapping, where a full disk would be a fatal signal.
            self._file.seek(self._end)
            self._file.write(values.contiguous().view(-1).view(torch.uint8).numpy().data)
            self._file.flush()
        except OSError as error:
            raise self._failure(error) from error
        offset = self._end - self._region_start
        self._end += _in_whole_pages(size)
        own = torch.frombuffer(self._region, dtype=torch.uint8, count=size, offset=offset)
        self._places[own.data_ptr()] = self._region, offset
        if is_resident:
            self._fetch(own)
        return own.view(values.dtype).view(values.shape)

    def swap(self, evicted: Tensor, fetched: Tensor) -> None:
        region, offset = self._places[evicted.data_ptr()]
        region.madvise(mmap.MADV_DONTNEED, offset, evicted.nbytes)
        self._fetch(fetched)

    def _fetch(self, held: Tensor) -> None:
        region, offset = self._places[held.data_ptr()]
        first_bytes = slice(offset, offset + held.nbytes, mmap.PAGESIZE)
        region[first_bytes] = region[first_bytes]

    def _map_region(self, size: int) -> None:
        """Maps more of the file. Linux would refuse one private mapping that is larger than its memory."""
        self._region_start = self._end = self._region_stop
        self._region_stop += size
        self._file.truncate(self._region_stop)
        self._region = mmap.mmap(self._file.fileno(), size, mmap.MAP_PRIVATE, offset=self._region_start)

    def _failure(self, error: OSError) -> ModelError:
        return ModelError(
            f"cannot keep the offloaded weights in {self._folder}: {error}; choose another --weights-dir"
        )


def check_can_map() -> None:
    """Raises `ModelError` where a `MappedMemory` could not discard its copies."""
    if sys.platform != "linux":
        raise ModelError("cpu_offload_gb needs Linux for a model on the CPU; set it to 0")


def _in_whole_pages(size: int) -> int:
    return size + -size % mmap.PAGESIZE
