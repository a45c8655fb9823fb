"""Just enough HTTP for the fault run, whose clients share their cores with the servers.

A general client takes several times the processor time for a request, and repeats some by itself.
"""

import asyncio
import re
from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec

BROKEN = OSError, asyncio.IncompleteReadError

_LENGTH = re.compile(rb"\ncontent-length: (\d+)")
_REQUEST_ID = re.compile(rb"\nx-request-id: (\S+)")


class Head(NamedTuple):
    status: int
    request_id: str | None
    length: int | None


class Connection:
    """For one request at a time. Close it after an error, or to leave a reply."""

    def __init__(self, url: str) -> None:
        self._address = urlsplit(url)
        self._writer: asyncio.StreamWriter | None = None

    async def open(self) -> None:
        if self._writer is None:
            self._reader, self._writer = await asyncio.open_connection(
                self._address.hostname, self._address.port
            )

    async def post(self, path: str, key: str, body: object, idempotency_key: str | None = None) -> Head:
        assert self._writer
        content = msgspec.json.encode(body)
        head = f"POST {path} HTTP/1.1\r\nhost: {self._address.netloc}\r\nauthorization: Bearer {key}\r\n"
        if idempotency_key:
            head += f"idempotency-key: {idempotency_key}\r\n"
        head += f"content-type: application/json\r\ncontent-length: {len(content)}\r\n\r\n"
        self._writer.write(head.encode() + content)
        answer = await self._reader.readuntil(b"\r\n\r\n")
        request_id, length = _REQUEST_ID.search(answer), _LENGTH.search(answer)
        return Head(
            int(answer[9:12]),
            request_id[1].decode() if request_id else None,
            int(length[1]) if length else None,
        )

    async def body(self, head: Head) -> bytes:
        if head.length is not None:
            return await self._reader.readexactly(head.length)
        chunks: list[bytes] = []
        while not chunks or chunks[-1]:
            size = int(await self._reader.readuntil(b"\r\n"), 16)
            chunks.append((await self._reader.readexactly(size + 2))[:-2])
        return b"".join(chunks)

    def close(self) -> None:
        if self._writer:
            self._writer.transport.abort()
            self._writer = None
