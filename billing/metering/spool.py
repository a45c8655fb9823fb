"""Where postings wait, on disk, while the database takes none.

Each worker has one file, and holds a lock on it for as long as it lives. So whoever can take that lock
knows that the worker is dead. A line is eight hex digits of CRC-32, a space, and the JSON that they cover.
"""

import fcntl
import os
import threading
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import msgspec
import structlog

from saltgate.billing.core.amounts import encode_amount, restore_amount
from saltgate.billing.metering.schemas import Posting

SPOOL_VERSION = 1

_SUFFIX = f".v{SPOOL_VERSION}.spool"

_encoder = msgspec.json.Encoder(enc_hook=encode_amount)
_decoder = msgspec.json.Decoder(Posting, dec_hook=restore_amount)
_log = structlog.get_logger()


class Spool:
    """One worker's spool file. Its methods block, and may be called from any thread."""

    def __init__(self, folder: Path, worker_id: str, descriptor: int = -1) -> None:
        """Without a `descriptor`, there is no file until `create` makes it."""
        self.worker_id = worker_id
        self._path = folder / f"{worker_id}{_SUFFIX}"
        self._descriptor = descriptor
        self._size = 0
        self._lock = threading.Lock()

    def create(self) -> Self:
        (folder := self._path.parent).mkdir(mode=0o700, parents=True, exist_ok=True)
        # Locked before it has its name, or another worker could take it for an orphan.
        unnamed = folder / f"{self.worker_id}.new"
        self._descriptor = os.open(unnamed, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        unnamed.rename(self._path)
        for entry in (folder, folder.parent):
            _sync_folder(entry)
        return self

    @classmethod
    def adopt_orphans(cls, folder: Path) -> Iterator[Self]:
        """The spools of dead workers. Each is locked, so no other worker takes it too."""
        for path in spool_files(folder):
            try:
                descriptor = os.open(path, os.O_RDONLY)
            except FileNotFoundError:
                continue
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(descriptor)
            else:
                yield cls(folder, path.name.removesuffix(_SUFFIX), descriptor)

    def append(self, postings: Sequence[Posting]) -> None:
        """Return once they are on disk. After an `OSError`, none of them is in the file."""
        data = b"".join(map(_line, postings))
        with self._lock:
            try:
                written = 0
                while written < len(data):
                    written += os.pwrite(self._descriptor, data[written:], self._size + written)
                os.fsync(self._descriptor)
            except OSError:
                os.ftruncate(self._descriptor, self._size)
                raise
            self._size += len(data)

    def clear(self) -> None:
        with self._lock:
            os.ftruncate(self._descriptor, 0)
            self._size = 0

    def read(self) -> list[Posting]:
        postings, damaged = read_spool(self._path)
        if damaged:
            self._set_aside(b"".join(damaged))
        return postings

    def reject(self, posting: Posting) -> None:
        """Keep a posting that the database will never take, so that the operator can look at it."""
        self._set_aside(_line(posting))

    def close(self, *, delete: bool) -> None:
        if delete:
            self._path.unlink(missing_ok=True)
        os.close(self._descriptor)

    def _set_aside(self, lines: bytes) -> None:
        aside = self._path.with_suffix(".rejected")
        with os.fdopen(os.open(aside, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "wb") as file:
            file.write(lines)
            file.flush()
            os.fsync(file.fileno())
        _log.error("usage that cannot be posted was set aside", file=str(aside))


def spool_folder(data_dir: Path, installation_id: str) -> Path:
    return data_dir.expanduser().resolve() / "spool" / installation_id


def spool_files(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"*{_SUFFIX}"))


def owners_in(folder: Path) -> set[str]:
    return {path.name.removesuffix(_SUFFIX) for path in spool_files(folder)}


def has_died_with_nothing_spooled(folder: Path, worker_id: str) -> bool:
    """Whether a worker's spool is unlocked and empty. False if unknown, as for one on another host."""
    try:
        with (folder / f"{worker_id}{_SUFFIX}").open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return not file.read(1)
    except OSError:
        return False


def unposted_usage(folder: Path) -> list[str]:
    """A line for each file with records that the database may lack."""
    lines = []
    for path in spool_files(folder):
        if count := len(read_spool(path)[0]):
            lines.append(f"{path}: {count} records wait for a server to replay them")
    for path in sorted(folder.glob("*.rejected")):
        lines.append(f"{path}: usage that could not be posted was set aside here")
    return lines


def read_spool(path: Path) -> tuple[list[Posting], list[bytes]]:
    """The postings, and the damaged lines. A last line that was cut short was never promised to anyone."""
    postings, damaged = [], []
    try:
        *lines, _cut_short = path.read_bytes().split(b"\n")
    except FileNotFoundError:  # another worker has just finished with it
        return [], []
    for line in lines:
        if posting := _posting(line):
            postings.append(posting)
        else:
            damaged.append(line + b"\n")
    return postings, damaged


def _posting(line: bytes) -> Posting | None:
    checksum, _, payload = line.partition(b" ")
    try:
        return _decoder.decode(payload) if checksum == b"%08x" % zlib.crc32(payload) else None
    except (msgspec.DecodeError, ArithmeticError):
        return None


def _line(posting: Posting) -> bytes:
    payload = _encoder.encode(posting)
    return b"%08x %s\n" % (zlib.crc32(payload), payload)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
