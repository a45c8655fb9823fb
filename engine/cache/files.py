"""Blocks on disk, a file each: `<model's folder>/v<format>-<identity>/<owner>/<block hash>.kv`.

A file is a magic number with the format's version, a SHA-256 of the block's hash and bytes, and those bytes.
Its modification time is its deadline, so that renewing it writes no data. If a model has several kinds of
cache, a page of any but the first has the kind's number after the hash, as one more byte.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

FORMAT_VERSION = 1

_MAGIC = b"SGKV" + FORMAT_VERSION.to_bytes(4)
_HEADER_SIZE = len(_MAGIC) + hashlib.sha256().digest_size
_BLOCK_FILE = re.compile(r"([0-9a-f]{64}(?:[0-9a-f]{2})?)\.kv")
_OWNER_FOLDER = re.compile(r"([0-9a-f]{32})\.([0-9]+)")
_MOST_RESERVED_BYTES = 1 << 30


class Shelf(NamedTuple):
    """The blocks of one owner since its last purge."""

    owner_hash: str
    epoch: int

    @classmethod
    def of(cls, owner: str, epoch: int) -> "Shelf":
        return cls(hashlib.sha256(owner.encode()).hexdigest()[:32], epoch)


class BlockFiles:
    """Its methods block, and may be called from any thread."""

    def __init__(self, folder: Path, identity: bytes) -> None:
        self.folder = folder / f"v{FORMAT_VERSION}-{hashlib.sha256(identity).hexdigest()[:32]}"

    def scan(self) -> Iterator[tuple[Shelf, bytes, int]]:
        """Each block's hash and deadline. What other weights or formats left here is deleted."""
        make_private_folder(self.folder)
        for other in set(self.folder.parent.glob("v*-*")) - {self.folder}:
            shutil.rmtree(other, ignore_errors=True)
        for path in self.folder.glob("*/*"):
            owner, name = _OWNER_FOLDER.fullmatch(path.parent.name), _BLOCK_FILE.fullmatch(path.name)
            with suppress(OSError):
                if owner and name:
                    yield Shelf(owner[1], int(owner[2])), bytes.fromhex(name[1]), _deadline_ms(path)
                elif path.suffix == ".new":
                    path.unlink()

    def write(self, shelf: Shelf, block_hash: bytes, data: bytes, until_ms: int) -> None:
        """Not synced: after a power cut, the checksum tells."""
        path = self._path(shelf, block_hash)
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

    def read(self, shelf: Shelf, block_hash: bytes) -> bytes | None:
        """`None` if the file is missing or damaged."""
        try:
            with self._path(shelf, block_hash).open("rb", buffering=0) as file:
                header, data = file.read(_HEADER_SIZE), file.read()
        except OSError:
            return None
        return data if header == _header(block_hash, data) else None

    def renew(self, shelf: Shelf, block_hash: bytes, until_ms: int) -> bool:
        """Whether the file is still there."""
        try:
            _set_deadline(self._path(shelf, block_hash), until_ms)
        except OSError:
            return False
        return True

    def delete(self, shelf: Shelf, block_hashes: list[bytes]) -> None:
        for block_hash in block_hashes:
            with suppress(OSError):
                self._path(shelf, block_hash).unlink()
        with suppress(OSError):  # unless it is empty
            self._path(shelf, b"").parent.rmdir()

    def spare_bytes(self) -> int:
        """Free space, less a reserve for the database and the spool, which may share the disk."""
        make_private_folder(self.folder)
        usage = shutil.disk_usage(self.folder)
        return usage.free - min(usage.total // 20, _MOST_RESERVED_BYTES)

    def _path(self, shelf: Shelf, block_hash: bytes) -> Path:
        return self.folder / f"{shelf.owner_hash}.{shelf.epoch}/{block_hash.hex()}.kv"


def delete_expired(folder: Path, before_ms: int) -> None:
    """For a model's folder that no engine of ours looks after."""
    with suppress(OSError):
        for path in folder.glob("v*-*/*/*"):
            with suppress(OSError):
                if _deadline_ms(path) < before_ms:
                    path.unlink()


def make_private_folder(folder: Path) -> None:
    """Unlike `mkdir`, this keeps the parents that it makes private too."""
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
