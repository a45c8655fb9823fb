"""Blocks on disk, a file each: `<model's folder>/v2-<identity>/<owner>/<block hash>.kv`.

A file is a magic number with the header's version, a SHA-256 of the block's hash and bytes, and those bytes.
Its modification time is its deadline, so that renewing it writes no data. If a model has several kinds of
cache, a page of any but the first has the kind's number after the hash, as one more byte.

A `v1` folder has the same files, but all in one KV format. It is renamed, so that a release which counts on
that never finds a page in another.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_MAGIC = b"SGKV" + (1).to_bytes(4)
_HEADER_SIZE = len(_MAGIC) + hashlib.sha256().digest_size
_BLOCK_FILE = re.compile(r"([0-9a-f]{64}(?:[0-9a-f]{2})?)\.kv")
_OWNER_FOLDER = re.compile(r"([0-9a-f]{32})\.([0-9]+)")
_MOST_RESERVED_BYTES = 1 << 30


class CachePartition(NamedTuple):
    """The blocks of one owner since its last purge."""

    owner_hash: str
    epoch: int

    @classmethod
    def of(cls, owner: str, epoch: int) -> "CachePartition":
        return cls(hashlib.sha256(owner.encode()).hexdigest()[:32], epoch)


class BlockFiles:
    """The disk tier's files for one model. Its methods block, and may be called from any thread."""

    def __init__(self, folder: Path, identity: bytes) -> None:
        name = hashlib.sha256(identity).hexdigest()[:32]
        self.folder = folder / f"v2-{name}"
        if (older := folder / f"v1-{name}").is_dir() and not self.folder.exists():
            older.rename(self.folder)

    def scan(self) -> Iterator[tuple[CachePartition, bytes, int]]:
        """Yields each block's partition, hash and deadline. Deletes the files of other weights or formats."""
        make_private_folder(self.folder)
        for other in set(self.folder.parent.glob("v*-*")) - {self.folder}:
            shutil.rmtree(other, ignore_errors=True)
        for path in self.folder.glob("*/*"):
            owner, name = _OWNER_FOLDER.fullmatch(path.parent.name), _BLOCK_FILE.fullmatch(path.name)
            with suppress(OSError):
                if owner and name:
                    yield CachePartition(owner[1], int(owner[2])), bytes.fromhex(name[1]), _deadline_ms(path)
                elif path.suffix == ".new":
                    path.unlink()

    def write(self, partition: CachePartition, block_hash: bytes, data: bytes, until_ms: int) -> None:
        """Writes a block without syncing it. After a power cut, the checksum shows any damage."""
        path = self._path(partition, block_hash)
        make_private_folder(path.parent)
        unnamed = path.with_suffix(".new")
        try:
            with os.fdopen(os.open(unnamed, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                file.write(_header(block_hash, data))
                file.write(data)
            _set_deadline(unnamed, until_ms)
            unnamed.rename(path)
        except OSError:
            unnamed.unlink(missing_ok=True)
            raise

    def read(self, partition: CachePartition, block_hash: bytes) -> bytes | None:
        """A block's bytes, or `None` if its file is missing or damaged."""
        try:
            with self._path(partition, block_hash).open("rb", buffering=0) as file:
                header, data = file.read(_HEADER_SIZE), file.read()
        except OSError:
            return None
        return data if header == _header(block_hash, data) else None

    def renew(self, partition: CachePartition, block_hash: bytes, until_ms: int) -> bool:
        """Moves a block's deadline. Returns whether its file is still there."""
        try:
            _set_deadline(self._path(partition, block_hash), until_ms)
        except OSError:
            return False
        return True

    def delete(self, partition: CachePartition, block_hashes: list[bytes]) -> None:
        for block_hash in block_hashes:
            with suppress(OSError):
                self._path(partition, block_hash).unlink()
        with suppress(OSError):  # unless it is empty
            self._path(partition, b"").parent.rmdir()

    def spare_bytes(self) -> int:
        """Free space, less a reserve for the database and the spool, which may share the disk."""
        make_private_folder(self.folder)
        usage = shutil.disk_usage(self.folder)
        return usage.free - min(usage.total // 20, _MOST_RESERVED_BYTES)

    def _path(self, partition: CachePartition, block_hash: bytes) -> Path:
        return self.folder / f"{partition.owner_hash}.{partition.epoch}/{block_hash.hex()}.kv"


def delete_expired(folder: Path, before_ms: int) -> None:
    """Deletes the expired blocks in the folder of a model that no engine is serving."""
    with suppress(OSError):
        for path in folder.glob("v*-*/*/*"):
            with suppress(OSError):
                if _deadline_ms(path) < before_ms:
                    path.unlink()


def delete_purged(folder: Path, epochs: Mapping[str, int]) -> None:
    """Deletes each owner's blocks from before its epoch, in a folder that no engine is using."""
    purged = dict(CachePartition.of(*one) for one in epochs.items())
    with suppress(OSError):
        for path in list(folder.glob("v*-*/*")):
            if (owner := _OWNER_FOLDER.fullmatch(path.name)) and int(owner[2]) < purged.get(owner[1], 0):
                shutil.rmtree(path, ignore_errors=True)


def make_private_folder(folder: Path) -> None:
    """Creates a folder and any missing parents, each for its owner alone."""
    if not folder.is_dir():
        make_private_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)


def _header(block_hash: bytes, data: bytes) -> bytes:
    checksum = hashlib.sha256(block_hash)
    checksum.update(data)
    return _MAGIC + checksum.digest()


def _deadline_ms(path: Path) -> int:
    return path.stat().st_mtime_ns // 1_000_000


def _set_deadline(path: Path, until_ms: int) -> None:
    os.utime(path, ns=(until_ms * 1_000_000,) * 2)
