"""What is known of the disk that has a folder, or would have it."""

import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import psutil

from saltgate.engine.fit.need import Need


class Files(NamedTuple):
    """Bytes that a start writes into a folder."""

    folder: Path
    purpose: str
    size: int
    is_optional: bool = False


def disk_needs(files: Iterable[Files]) -> list[Need]:
    """One for each disk that is written to."""
    by_mount = defaultdict(list)
    for one in files:
        if one.size:
            by_mount[_mount_of(one.folder)].append(one)
    return [_need(mount, own) for mount, own in by_mount.items()]


def is_writable(folder: Path) -> bool:
    return (nearest := _existing(folder)[0]).is_dir() and os.access(nearest, os.W_OK)


def is_in_ram(folder: Path) -> bool:
    types = {Path(one.mountpoint): one.fstype for one in psutil.disk_partitions(all=True)}
    return types.get(_mount_of(folder)) == "tmpfs"


def _need(mount: Path, files: list[Files]) -> Need:
    parts = Counter[str]()
    for one in files:
        parts[one.purpose] += one.size
    free = shutil.disk_usage(_existing(files[0].folder)[0]).free
    optional = sum(one.size for one in files if one.is_optional)
    return Need("disk", f"the disk at {mount}", dict(parts), free, optional=optional)


def _mount_of(folder: Path) -> Path:
    return next(one for one in _existing(folder) if os.path.ismount(one))


def _existing(folder: Path) -> list[Path]:
    """Those that exist of the folder and its parents, nearest first."""
    whole = folder.resolve()
    return [one for one in (whole, *whole.parents) if os.access(one, os.F_OK)]
