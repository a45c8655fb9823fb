"""The directory on Redis: a key for each prefix, in a slot that depends on its salt.

A value is the entry's deadline in six bytes, and then a bit for each server, the lowest first.
"""

import asyncio
import dataclasses
import hashlib
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar
from zlib import crc32

from redis.asyncio import Redis, RedisCluster

from saltgate.engine.cache.tiers import wall_clock_ms
from saltgate.gateway.redis_servers.sharding import hash_tag
from saltgate.gateway.redis_servers.url import FAILURES, RedisUrl

_CONNECTIONS = 8
_WAIT_SECONDS = 0.25  # of a request, for a look-up
# The client's own, after which it asks where a slot has gone. It would not if it were merely cancelled.
_TIMEOUTS = {"socket_timeout": 1, "socket_connect_timeout": 1}
_LINGER_SECONDS = 0.05
_RETRY_SECONDS = 1
_SPARE = 1 / 16  # of an entry's life, added so that a prefix in steady use is seldom written again
_MOST_KNOWN = 4096
_DEADLINE_SPAN = 1 << 48
_NOTE = """
for index, key in ipairs(KEYS) do
  local value, life_ms = ARGV[2 * index - 1], ARGV[2 * index]
  if not redis.call('SET', key, value, 'PX', life_ms, 'NX') then
    local old, bytes = redis.call('GET', key), {}
    for place = 7, math.max(#old, #value) do
      bytes[place - 6] = string.char(bit.bor(old:byte(place) or 0, value:byte(place) or 0))
    end
    if struct.unpack('<I6', value) > struct.unpack('<I6', old) then
      redis.call('SET', key, value:sub(1, 6) .. table.concat(bytes), 'PX', life_ms)
    else
      redis.call('SETRANGE', key, 6, table.concat(bytes))
    end
  end
end
"""

T = TypeVar("T")


class _Entry(NamedTuple):
    holders: int = 0
    until_ms: int = 0

    @classmethod
    def decode(cls, value: bytes) -> "_Entry":
        return cls(*divmod(int.from_bytes(value, "little"), _DEADLINE_SPAN))

    def encode(self) -> bytes:
        whole = self.holders * _DEADLINE_SPAN + self.until_ms
        return whole.to_bytes((whole.bit_length() + 7) // 8, "little")


_NO_ENTRY = _Entry()


class _Shard:
    """The keys of one slot. Look-ups of the same moment share a command, and so do notes for a little longer.

    Once it fails or is slow, no look-up waits for it until it has answered again. Notes go on trying.
    """

    def __init__(self, redis: Redis | RedisCluster, prefix: bytes) -> None:
        self.tasks: set[asyncio.Task[Any]] = set()
        self._redis = redis
        self._prefix = prefix
        self._is_down = False
        self._known: dict[bytes, _Entry] = {}  # what Redis was last seen to have, or is about to get
        self._sought: set[bytes] = set()
        self._next_read: asyncio.Task[dict[bytes, _Entry]] | None = None
        self._unsent: dict[bytes, _Entry] = {}
        self._unsent_salts: set[bytes] = set()
        self._is_flushed = asyncio.Event()
        self._sending: dict[bytes, _Entry] = {}

    async def holders(self, keys: Sequence[bytes]) -> list[int]:
        sending, unsent = self._sending, self._unsent
        found = {} if self._is_down else await self._find(keys)
        holders = dict.fromkeys(keys, 0)
        for entries in (found, sending, unsent, self._unsent):
            for key in holders.keys() & entries.keys():
                holders[key] |= entries[key].holders
        return [holders[key] for key in keys]

    def note(self, salt: bytes, number: int, deadlines: Mapping[bytes, int]) -> None:
        was_idle, now_ms = not (self._unsent or self._sending), wall_clock_ms()
        for key, until_ms in deadlines.items():
            known = self._known.get(key, _NO_ENTRY)
            if not (known.holders >> number & 1 and known.until_ms >= until_ms):
                holders, unsent_ms = self._unsent.get(key, _NO_ENTRY)
                padded_ms = max(until_ms + int(max(until_ms - now_ms, 0) * _SPARE), unsent_ms)
                self._known[key] = self._unsent[key] = _Entry(holders | 1 << number, padded_ms)
                self._unsent_salts.add(salt)
        if was_idle and self._unsent:
            self._start(self._write())

    def flush(self, salt: bytes) -> None:
        if salt in self._unsent_salts and not self._is_down:
            self._is_flushed.set()

    async def _find(self, keys: Sequence[bytes]) -> dict[bytes, _Entry]:
        self._sought.update(keys)
        read = self._next_read = self._next_read or self._start(self._read())
        await asyncio.wait([read], timeout=_WAIT_SECONDS)
        if not read.done():
            self._mark_down()
        return read.result() if read.done() and not read.cancelled() else {}

    async def _read(self) -> dict[bytes, _Entry]:
        sought, self._sought, self._next_read = self._sought, set(), None
        try:
            values = await self._redis.execute_command("MGET", *[self._prefix + key for key in sought])
        except FAILURES:
            self._mark_down()
            return {}
        self._is_down = False
        found = {key: _Entry.decode(value) for key, value in zip(sought, values, strict=True) if value}
        for key in self._known.keys() & sought:
            del self._known[key]
        self._known |= found
        self._bound_known()
        return found

    async def _write(self) -> None:
        while self._unsent:
            with suppress(TimeoutError):
                async with asyncio.timeout(_RETRY_SECONDS if self._is_down else _LINGER_SECONDS):
                    await self._is_flushed.wait()
            self._is_flushed.clear()
            self._unsent_salts.clear()
            self._sending, self._unsent, now_ms = self._unsent, {}, wall_clock_ms()
            arguments: list[bytes | int] = [self._prefix + key for key in self._sending]
            for entry in self._sending.values():
                arguments += entry.encode(), max(1, entry.until_ms - now_ms)
            try:
                await self._redis.execute_command("EVAL", _NOTE, len(self._sending), *arguments)
                self._is_down = False
            except FAILURES:
                self._mark_down()
            finally:
                self._sending = {}
            self._bound_known()

    def _mark_down(self) -> None:
        self._is_down = True
        self._known.clear()

    def _bound_known(self) -> None:
        if len(self._known) > _MOST_KNOWN:
            self._known.clear()

    def _start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self.tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self.tasks.discard)
        return task


class RedisDirectory:
    def __init__(self, url: str, installation_id: str, model: str) -> None:
        place = RedisUrl.parse(url)
        self._redis = dataclasses.replace(place, options=place.options | _TIMEOUTS).client(_CONNECTIONS)
        owner = hashlib.sha256(f"{installation_id}:{model}".encode()).digest()[:4]
        tags = [f"{{{hash_tag(shard, place.shards)}}}" for shard in range(place.shards)]
        self._shards = [
            _Shard(self._redis, f"saltgate:p:{tag}".encode() + owner)
            for tag in (tags if place.kind == "cluster" else [""])
        ]

    async def holders(self, salt: bytes, keys: Sequence[bytes]) -> list[int]:
        return await self._shard_of(salt).holders(keys)

    def note(self, salt: bytes, number: int, deadlines: Mapping[bytes, int]) -> None:
        self._shard_of(salt).note(salt, number, deadlines)

    def flush(self, salt: bytes) -> None:
        self._shard_of(salt).flush(salt)

    async def close(self) -> None:
        tasks = [task for shard in self._shards for task in shard.tasks]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        with suppress(*FAILURES):
            await self._redis.aclose()

    def _shard_of(self, salt: bytes) -> _Shard:
        return self._shards[crc32(salt) % len(self._shards)]
