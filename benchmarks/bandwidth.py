"""The fastest that this machine's cores read memory, and the bytes that decoding must read."""

import ctypes
import mmap
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product
from pathlib import Path

import numpy as np

from saltgate.engine.loading.source import ModelSource

_LEAST_BYTES = 1 << 30
_LEAST_BYTES_A_THREAD = 64 << 20  # far more than any core's share of the caches
_STREAMS = 1, 2, 4, 8, 16
_BYTES_AHEAD = 0, 1024, 4096


class MemoryReader:
    """Reads a buffer in huge pages on several threads, with a loop that it compiles for this processor."""

    def __init__(self, threads: int, scratch: Path) -> None:
        source, library = Path(__file__).with_name("read_memory.c"), scratch / "read_memory.so"
        subprocess.run(["cc", "-O3", "-march=native", "-shared", "-fPIC", source, "-o", library], check=True)
        self._read = ctypes.CDLL(str(library)).read_memory
        self._read.argtypes = [ctypes.c_void_p, *[ctypes.c_size_t] * 3]
        self._threads = threads
        self._part_bytes = max(_LEAST_BYTES >> (threads - 1).bit_length(), _LEAST_BYTES_A_THREAD)

    def bytes_a_second(self) -> float:
        """The best rate of any way to read."""
        with ThreadPoolExecutor(self._threads) as pool:
            parts = list(pool.map(_filled, [self._part_bytes] * self._threads))

            def seconds_for(streams: int, ahead: int) -> float:
                began = time.perf_counter()
                list(pool.map(lambda part: self._read(part.ctypes.data, part.nbytes, streams, ahead), parts))
                return time.perf_counter() - began

            least = min(seconds_for(*way) for way in product(_STREAMS, _BYTES_AHEAD))
        return self._threads * self._part_bytes / least


def _filled(size: int) -> np.ndarray:
    """Memory that differs from page to page, so that no hypervisor merges it."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # only Linux has them
        memory.madvise(mmap.MADV_HUGEPAGE)
    words = np.frombuffer(memory, np.uint64)
    words[::512] = np.random.default_rng().integers(1 << 62, size=len(words) // 512)
    return words


def bytes_for_a_token(source: ModelSource, context: int) -> int:
    """The int8 weights of the layers and the head, and the keys and values of `context` tokens."""
    caches = [layer.mixer.cache for layer in source.plan.layers]
    formats = source.placement.kv_formats
    kv_bytes = sum(one.page_bytes(min(context, one.window or context), formats) for one in caches)
    return source.plan.active_weights + kv_bytes
