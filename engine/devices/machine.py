"""The processor time and memory that this process may use, within its container's limits."""

import ctypes
import math
import os
import signal
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_PR_SET_PDEATHSIG = 1


def usable_cores() -> int:
    # Physical cores: a second thread on one adds nothing to these kernels.
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    match _cgroup_numbers("cpu.max") or _cgroup_numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"):
        case [quota, period]:
            limits.append(math.ceil(quota / period))
    return min(limits)


def free_memory() -> int:
    """Bytes of RAM that can still be taken."""
    limits = _cgroup_numbers("memory.max") or _cgroup_numbers("memory/memory.limit_in_bytes")
    resident = psutil.Process().memory_info().rss
    for rank in psutil.Process().children() if limits else ():
        with suppress(psutil.Error):
            resident += rank.memory_info().rss
    return min([psutil.virtual_memory().available, *(limit - resident for limit in limits)])


def give_back_freed_memory() -> None:
    """Returns freed memory to the system. glibc keeps what lies between blocks that are still in use."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def wake_when_orphaned() -> None:
    """Asks for SIGCONT when the parent dies, so that even a stopped process exits and frees its memory."""
    if psutil.LINUX:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)


def _cgroup_numbers(*names: str) -> list[int]:
    """The numbers in these files, or none if one is missing or says that there is no limit."""
    try:
        words = [word for name in names for word in (_CGROUP / name).read_text().split()]
    except OSError:
        return []
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []
