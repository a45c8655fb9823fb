"""The limits of this process's control groups, in version 1 or 2. A group is also held to its parents'."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def cpu_quota(root: Path = Path("/")) -> float | None:
    """How many CPUs' worth of time it may use."""
    limits = _limits(root, "cpu", v1=["cpu.cfs_quota_us", "cpu.cfs_period_us"], v2=["cpu.max"])
    return min((quota / period for quota, period in limits), default=None)


def memory_limit(root: Path = Path("/")) -> int | None:
    limits = _limits(root, "memory", v1=["memory.limit_in_bytes"], v2=["memory.max"])
    return min((size for [size] in limits), default=None)


def _limits(root: Path, controller: str, v1: list[str], v2: list[str]) -> Iterator[list[int]]:
    """The numbers in the files of each group that sets a limit."""
    mounts = root / "sys/fs/cgroup"
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount, files = (mounts / controller, v1) if controllers else (mounts, v2)
        # A container may have its own group at the top of the mount, and none of the folders below.
        group = PurePosixPath(name.lstrip("/"))
        for folder in (group, *group.parents):
            words = [word for file in files for word in _text(mount / folder / file).split()]
            if words and all(word.isdigit() for word in words):  # no limit is "max" or -1
                yield [int(word) for word in words]


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
