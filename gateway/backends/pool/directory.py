"""Which replicas have been sent a prefix, by its mark. It only gives hints: losing it costs compute."""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Protocol

from redis.asyncio import BlockingConnectionPool, Redis
from redis.exceptions import RedisError

from engine.cache.tiers import wall_clock_ms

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
    async def holders(self, marks: Sequence[bytes]) -> list[int]:
        """For each mark, a bit for the number of each replica."""

    async def note(self, number: int, deadlines: Mapping[bytes, int]) -> None:
        """That replica has the marks, until those times in Unix milliseconds."""

    async def close(self) -> None: ...


class MemoryDirectory:
    """For a gateway that is alone. It forgets by use, and not by time."""

    def __init__(self) -> None:
        self._holders: OrderedDict[bytes, int] = OrderedDict()

    async def holders(self, marks: Sequence[bytes]) -> list[int]:
        return [self._holders.get(mark, 0) for mark in marks]

    async def note(self, number: int, deadlines: Mapping[bytes, int]) -> None:
        for mark in deadlines:
            self._holders[mark] = self._holders.pop(mark, 0) | 1 << number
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

    async def holders(self, marks: Sequence[bytes]) -> list[int]:
        with suppress(RedisError, OSError):
            async with asyncio.timeout(_ANSWER_SECONDS):
                found = await self._redis.mget([self._prefix + mark for mark in marks])
                return [int.from_bytes(one, "little") if isinstance(one, bytes) else 0 for one in found]
        return [0] * len(marks)

    async def note(self, number: int, deadlines: Mapping[bytes, int]) -> None:
        now_ms = wall_clock_ms()
        lives = [max(1, until_ms - now_ms) for until_ms in deadlines.values()]
        with suppress(RedisError, OSError):
            async with asyncio.timeout(_ANSWER_SECONDS):
                await self._note([self._prefix + mark for mark in deadlines], [number, *lives])

    async def close(self) -> None:
        await self._redis.aclose()
