from typing import NamedTuple, Self

from saltgate.gateway.redis_servers.pipeline import Pipeline


class Program(NamedTuple):
    """What a server runs: Redis or Valkey, and which version."""

    name: str
    version: str

    @classmethod
    async def of(cls, server: Pipeline) -> Self:
        greeting = await server.call("HELLO", 2)  # which any user may send, unlike INFO
        return cls(*(greeting[greeting.index(field) + 1].decode() for field in (b"server", b"version")))

    @property
    def replicates_scripts(self) -> bool:
        return int(self.version.partition(".")[0]) < 7

    def __str__(self) -> str:
        return f"{self.name.title()} {self.version}"
