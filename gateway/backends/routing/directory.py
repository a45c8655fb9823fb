"""Which servers have been sent a prefix, by its key. It only gives hints: losing it costs compute."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Protocol

from saltgate.gateway.backends.routing.redis_directory import RedisDirectory

_MOST_IN_MEMORY = 200_000


class Directory(Protocol):
    """`salt` is the one that the keys were made with."""

    async def holders(self, salt: bytes, keys: Sequence[bytes]) -> list[int]:
        """For each key, a bit for the number of each server."""

    def note(self, salt: bytes, number: int, deadlines: Mapping[bytes, int]) -> None:
        """Records that a server has each prefix, until its deadline in Unix milliseconds."""

    def flush(self, salt: bytes) -> None:
        """Lets other workers know a salt's notes at once. Otherwise they may wait a moment for more."""

    async def close(self) -> None: ...


class MemoryDirectory:
    """The directory of a gateway that is alone. It forgets the least recently used, whatever the deadline."""

    def __init__(self) -> None:
        self._holders: OrderedDict[bytes, int] = OrderedDict()

    async def holders(self, salt: bytes, keys: Sequence[bytes]) -> list[int]:
        return [self._holders.get(key, 0) for key in keys]

    def note(self, salt: bytes, number: int, deadlines: Mapping[bytes, int]) -> None:
        for key in deadlines:
            self._holders[key] = self._holders.pop(key, 0) | 1 << number
        while len(self._holders) > _MOST_IN_MEMORY:
            self._holders.popitem(last=False)

    def flush(self, salt: bytes) -> None:
        pass

    async def close(self) -> None:
        self._holders.clear()


def open_directory(redis_url: str | None, installation_id: str, pool: str) -> Directory:
    return RedisDirectory(redis_url, installation_id, pool) if redis_url else MemoryDirectory()
