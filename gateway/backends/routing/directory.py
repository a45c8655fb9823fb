"""Which servers have been sent a prefix, by its key. It only gives hints: losing it costs compute."""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Protocol

from redis.asyncio import BlockingConnectionPool, Redis
from redis.exceptions import RedisError

from saltgate.engine.cache.tiers import wall_clock_ms

_MOST_IN_MEMORY = 200_000
_CONNECTIONS = 8
_ANSWER_SECONDS = 1
_NOTE = """
local byte, bit = math.floor(ARGV[1] / 8), ARGV[1] % 8
for index, key in ipairs(KEYS) do
  redis.call('SETBIT', key, byte * 8 + 7 - bit, 1)
  if redis.call('PTTL', key) < tonumber(ARGV[index + 1]) then redis.call('PEXPIRE', key, ARGV[index + 1]) end
end
"""


class Directory(Protocol):
    async def holders(self, keys: Sequence[bytes]) -> list[int]:
        """For each key, a bit for the number of each server."""

    async def note(self, number: int, deadlines: Mapping[bytes, int]) -> None:
        """Records that a server has each prefix, until its deadline in Unix milliseconds."""

    async def close(self) -> None: ...


class MemoryDirectory:
    """The directory of a gateway that is alone. It forgets the least recently used, whatever the deadline."""

    def __init__(self) -> None:
        self._holders: OrderedDict[bytes, int] = OrderedDict()

    async def holders(self, keys: Sequence[bytes]) -> list[int]:
        return [self._holders.get(key, 0) for key in keys]

    async def note(self, number: int, deadlines: Mapping[bytes, int]) -> None:
        for key in deadlines:
            self._holders[key] = self._holders.pop(key, 0) | 1 << number
        while len(self._holders) > _MOST_IN_MEMORY:
            self._holders.popitem(last=False)

    async def close(self) -> None:
        self._holders.clear()


class RedisDirectory:
    def __init__(self, url: str, installation_id: str, model: str) -> None:
        pool = BlockingConnectionPool.from_url(url, max_connections=_CONNECTIONS, protocol=2)
        self._redis = Redis.from_pool(pool)
        self._note = self._redis.register_script(_NOTE)
        self._prefix = (
            f"saltgate:{installation_id}:m1:".encode() + hashlib.sha256(model.encode()).digest()[:4]
        )

    async def holders(self, keys: Sequence[bytes]) -> list[int]:
        with suppress(RedisError, OSError):
            async with asyncio.timeout(_ANSWER_SECONDS):
                found = await self._redis.mget([self._prefix + key for key in keys])
                return [int.from_bytes(one, "little") if isinstance(one, bytes) else 0 for one in found]
        return [0] * len(keys)

    async def note(self, number: int, deadlines: Mapping[bytes, int]) -> None:
        now_ms = wall_clock_ms()
        lives = [max(1, until_ms - now_ms) for until_ms in deadlines.values()]
        with suppress(RedisError, OSError):
            async with asyncio.timeout(_ANSWER_SECONDS):
                await self._note([self._prefix + key for key in deadlines], [number, *lives])

    async def close(self) -> None:
        await self._redis.aclose()


def open_directory(redis_url: str | None, installation_id: str, pool: str) -> Directory:
    return RedisDirectory(redis_url, installation_id, pool) if redis_url else MemoryDirectory()
