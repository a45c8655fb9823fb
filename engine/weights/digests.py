"""The SHA-256 of a model's files, kept on disk so that each file is read for it only once."""

import hashlib
import logging
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import msgspec

from saltgate.engine.cache.files import make_private_folder

_SECOND_NS = 10**9
_CLOCK_TICK_NS = 20 * 10**6  # twice the step of the coarsest clock that a kernel stamps files by

_log = logging.getLogger(__name__)


class _Version(NamedTuple):
    """What tells a file from what was at its path before. Unlike the mtime, the ctime cannot be set back."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, descriptor: int) -> Self:
        status = os.fstat(descriptor)
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    @property
    def is_settled(self) -> bool:
        """Whether any write from now on would get a later ctime. Some file systems keep only even seconds."""
        step_ns = 0 if self.ctime_ns % _SECOND_NS else 2 * _SECOND_NS
        return time.time_ns() > self.ctime_ns + step_ns + _CLOCK_TICK_NS


class _Note(NamedTuple):
    version: _Version
    digest: bytes


class FileDigests:
    """Keeps a note for each file in `folder`. A note that is stale or damaged counts as missing."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def of(self, path: Path) -> bytes:
        note_path = self._folder / f"{hashlib.sha256(os.fsencode(path)).hexdigest()[:32]}.json"
        with path.open("rb") as file:
            version = _Version.of(file.fileno())
            with suppress(OSError, msgspec.DecodeError):
                if (note := msgspec.json.decode(note_path.read_bytes(), type=_Note)).version == version:
                    return note.digest
            # Asked before the file is read: a write during the reading then leaves the note stale.
            is_settled = version.is_settled
            digest = hashlib.file_digest(file, "sha256").digest()
        if is_settled:
            try:
                make_private_folder(self._folder)
                note_path.write_bytes(msgspec.json.encode(_Note(version, digest)))
            except OSError as error:
                _log.warning("The next start will hash %s again: %s", path, error)
        return digest
