"""The processor time and memory that this process may use, within its container's limits."""

import ctypes
import math
import os
import signal
from contextlib import suppress

import psutil

from saltgate.engine.devices import cgroups, topology

_PR_SET_PDEATHSIG = 1


def usable_cpus() -> set[int]:
    return os.sched_getaffinity(0) if psutil.LINUX else set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    # Physical cores: a second thread on one adds nothing to these kernels.
    cores = topology.count_cores(usable_cpus()) if psutil.LINUX else psutil.cpu_count(logical=False) or 1
    return min(cores, math.ceil(cgroups.cpu_quota() or cores))


def total_memory() -> int:
    total: int = psutil.virtual_memory().total
    return min(total, cgroups.memory_limit() or total)


def free_memory() -> int:
    """Bytes of RAM that can still be taken."""
    available = psutil.virtual_memory().available
    if (limit := cgroups.memory_limit()) is None:
        return available
    resident = psutil.Process().memory_info().rss
    for rank in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            resident += rank.memory_info().rss
    return min(available, limit - resident)


def give_back_freed_memory() -> None:
    """Returns freed memory to the system. glibc keeps what lies between blocks that are still in use."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def wake_when_orphaned() -> None:
    """Asks for SIGCONT when the parent dies, so that even a stopped process exits and frees its memory."""
    if psutil.LINUX:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)
