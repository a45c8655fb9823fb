"""A backup's file: a line with the format's version, then frames with the manifest, the rows, and nothing.

A frame is its content's length in four bytes, a SHA-256, and the content, which is MessagePack under zlib.
Each hash covers the one before, so a frame cannot be changed, lost or moved unnoticed.
"""

import hashlib
import re
import zlib
from collections.abc import AsyncIterable, AsyncIterator, Iterator
from typing import BinaryIO

import msgspec

from saltgate.billing.core.errors import InvalidInputError
from saltgate.gateway.backups.tables import Manifest, RowChunk

BACKUP_VERSION = 1
MAGIC = b"saltgate backup "

_FIRST_LINE = re.compile(re.escape(MAGIC) + rb"(\d+)\n")
_LENGTH_BYTES, _HASH_BYTES = 4, 32
_READ_BYTES = 2**20


async def write_backup(file: BinaryIO, manifest: Manifest, all_rows: AsyncIterable[RowChunk]) -> None:
    file.write(chain := b"%s%d\n" % (MAGIC, BACKUP_VERSION))

    def write_frame(value: Manifest | RowChunk | None) -> None:
        nonlocal chain
        content = b"" if value is None else zlib.compress(msgspec.msgpack.encode(value), 1)
        chain = hashlib.sha256(chain + content).digest()
        file.write(len(content).to_bytes(_LENGTH_BYTES) + chain + content)

    write_frame(manifest)
    async for rows in all_rows:
        write_frame(rows)
    write_frame(None)


class BackupReader:
    """Reads a backup, and gives out only what it has checked. Damage raises `InvalidInputError`."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file = file
        self._name = name
        self._frames = self._read_frames()
        self.manifest = msgspec.msgpack.decode(zlib.decompress(next(self._frames)), type=Manifest)

    async def rows(self) -> AsyncIterator[RowChunk]:
        for content in self._frames:
            yield msgspec.msgpack.decode(zlib.decompress(content), type=RowChunk)

    def check_the_rest(self) -> None:
        for _ in self._frames:
            pass

    def _read_frames(self) -> Iterator[bytes]:
        chain = self._read_first_line()
        while True:
            length = int.from_bytes(self._read(_LENGTH_BYTES))
            expected, content = self._read(_HASH_BYTES), self._read(length)
            if (chain := hashlib.sha256(chain + content).digest()) != expected:
                raise InvalidInputError(f"{self._name} is damaged: a checksum is wrong; use another copy")
            if not content:
                break
            yield content
        if self._file.read(1):
            raise InvalidInputError(f"{self._name} is damaged: it goes on after its end; use another copy")

    def _read_first_line(self) -> bytes:
        line = self._file.readline(len(MAGIC) + 10)
        if not (found := _FIRST_LINE.fullmatch(line)):
            raise InvalidInputError(
                f"{self._name} is not a file of `saltgate backup`, or has been changed since; "
                "if it was compressed or encrypted, undo that first"
            )
        if (version := int(found[1])) != BACKUP_VERSION:
            raise InvalidInputError(
                f"{self._name} has format {version}, but this release reads {BACKUP_VERSION}; "
                "upgrade Saltgate"
            )
        return line

    def _read(self, size: int) -> bytes:
        content = bytearray()
        while len(content) < size:  # in parts, because a damaged length may be of gigabytes
            if not (part := self._file.read(min(size - len(content), _READ_BYTES))):
                raise InvalidInputError(f"{self._name} is cut short or damaged; use another copy")
            content += part
        return bytes(content)
