"""What `--redis-url` says, and redis-py's clients for it. No error here repeats the URL, or its passwords."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self
from urllib.parse import unquote

from redis.asyncio import BlockingConnectionPool, Connection, Redis, RedisCluster, SSLConnection
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import Sentinel, SentinelConnectionPool
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException, RedisError

FAILURES = (RedisError, RedisClusterException, OSError)
"""All that a client raises when Redis cannot be used. A timeout is an `OSError`."""

DEFAULT_SHARDS = 3  # the primaries of the smallest cluster. Each further shard divides the batches again
MOST_SHARDS = 120
SENTINEL_SECONDS = 1

Kind = Literal["server", "sentinel", "cluster"]

_FORMS = {
    "server": "redis://:password@host:6379/0",
    "sentinel": "redis+sentinel://:password@host:26379,host:26379/service/0",
    "cluster": "redis+cluster://:password@host:6379,host:6379",
}
_SEVERAL = re.compile(
    r"(?P<scheme>rediss?)\+(?:sentinel|cluster)://(?P<user>[^/?#]*@)?(?P<hosts>[^/?#@]+)"
    r"(?P<path>/[^?#@]*)?(?P<query>\?[^#]*)?",
    re.IGNORECASE,
)
_CUT_PASSWORD = re.compile(r"redis[\w+]*://[^/?#@]*:[^/?#@]*[/?#][^=]*@", re.IGNORECASE)
_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[0-9a-fA-F:.]+)\]|(?P<name>[\w.-]+))(?::(?P<port>[0-9]{1,5}))?")
# No URL can change these. A command whose answer was lost may have been applied, so it is never sent again.
_FIXED_OPTIONS = {"retry": Retry(NoBackoff(), 0), "decode_responses": False, "protocol": 2}
_POOL_OPTIONS = ("connection_class", "max_connections", "timeout")


class RedisUrlError(ValueError):
    pass


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class RedisUrl:
    """`seeds` are the sentinels, or some nodes of the cluster. `options` are for a connection to the data."""

    kind: Kind
    options: dict[str, Any] = field(repr=False)
    connection_class: type[Connection] = Connection
    seeds: tuple[Address, ...] = ()
    service: str = ""
    sentinel_login: dict[str, str] = field(default_factory=dict, repr=False)
    shards: int = 1

    @classmethod
    def parse(cls, url: str) -> Self:
        url = re.sub(r"^valkey", "redis", url)  # its providers write its own name
        scheme = url.partition("://")[0].lower()
        kind: Kind = "sentinel" if "+sentinel" in scheme else "cluster" if "+cluster" in scheme else "server"
        if _CUT_PASSWORD.match(url):  # its pieces would be taken for a host, a port or an option
            raise RedisUrlError("the Redis URL has an @ after its host; percent-encode its password")
        try:
            parsed = cls._of(kind, url) if kind == "server" else cls._of_several(kind, url)
            parsed.connection()  # which checks the options, and does not connect
        except RedisUrlError:
            raise
        except (ValueError, TypeError, RedisError) as error:
            if unknown := re.search(r"keyword argument ('\w+')", str(error)):
                raise RedisUrlError(f"the Redis URL has the unknown option {unknown[1]}") from None
            if invalid := re.search(r"Invalid value for ('\w+')", str(error)):
                raise RedisUrlError(f"the Redis URL has an invalid value for {invalid[1]}") from None
            others = ", or begin with redis+sentinel:// or redis+cluster://" if kind == "server" else ""
            raise RedisUrlError(f"the Redis URL must look like {_FORMS[kind]}{others}") from None
        return parsed

    def client(self, connections: int) -> Redis | RedisCluster:
        """A client that connects at its first command, and follows failovers.

        Commands wait their turn for one of the `connections`, except on a cluster, which opens more.
        """
        is_secure = self.connection_class is SSLConnection
        if self.kind == "cluster":
            nodes = [ClusterNode(*seed) for seed in self.seeds]
            return RedisCluster(
                startup_nodes=nodes,
                require_full_coverage=False,
                dynamic_startup_nodes=False,  # the URL's names outlast the addresses that nodes announce
                ssl=is_secure,
                **self.options,
            )
        if self.kind == "sentinel":
            options = self._sentinel_options() | {"ssl": is_secure, "socket_timeout": SENTINEL_SECONDS}
            sentinels = Sentinel(self.seeds, sentinel_kwargs=options, ssl=is_secure, **self.options)
            client: Redis = sentinels.master_for(
                self.service, _SentinelClient, _SentinelPool, max_connections=connections
            )
            return client
        pool = BlockingConnectionPool(connections, connection_class=self.connection_class, **self.options)
        return Redis.from_pool(pool)

    def connection(self, address: Address | None = None) -> Connection:
        """One connection, not yet made, to the only server or the one at `address`. It has no deadlines."""
        own: dict[str, Any] = {"socket_timeout": None, **(address._asdict() if address else {})}
        return self.connection_class(**self.options | own)

    def sentinel_connection(self, address: Address) -> Connection:
        return self.connection_class(**self._sentinel_options(), **address._asdict())

    def _sentinel_options(self) -> dict[str, Any]:
        for_the_data = "username", "password", "db"
        shared = {name: value for name, value in self.options.items() if name not in for_the_data}
        return shared | self.sentinel_login

    @classmethod
    def _of(cls, kind: Kind, url: str) -> Self:
        given: dict[str, Any] = dict(parse_url(url))
        options = {name: value for name, value in given.items() if name not in _POOL_OPTIONS}
        return cls(kind, options | _FIXED_OPTIONS, given.get("connection_class", Connection))

    @classmethod
    def _of_several(cls, kind: Kind, url: str) -> Self:
        if not (parts := _SEVERAL.fullmatch(url)):
            raise ValueError
        one = cls._of(kind, f"{parts['scheme']}://{parts['user'] or ''}host{parts['query'] or ''}")
        options = {name: value for name, value in one.options.items() if name != "host"}
        port = 26379 if kind == "sentinel" else 6379
        seeds = tuple(dict.fromkeys(_address(text, port) for text in parts["hosts"].split(",")))
        path = (parts["path"] or "").strip("/")
        if kind == "cluster":
            if path not in ("", "0") or options.pop("db", 0):
                raise RedisUrlError("a Redis cluster has only database 0, so its URL takes no other")
            shards = options.pop("shards", str(DEFAULT_SHARDS))
            if not (shards.isdecimal() and 1 <= int(shards) <= MOST_SHARDS):
                raise RedisUrlError(f"the Redis URL's shards must be a number from 1 to {MOST_SHARDS}")
            return cls(kind, options, one.connection_class, seeds, shards=int(shards))
        service, _, database = path.partition("/")
        if not service or not (database or "0").isdecimal():
            raise ValueError
        options.setdefault("db", int(database or 0))
        names = [name for name in ("username", "password") if f"sentinel_{name}" in options]
        login = {name: options.pop(f"sentinel_{name}") for name in names}
        return cls(kind, options, one.connection_class, seeds, unquote(service), login)


def _address(text: str, default_port: int) -> Address:
    if (
        not (parts := _ADDRESS.fullmatch(text))
        or not 0 < (port := int(parts["port"] or default_port)) < 2**16
    ):
        raise ValueError
    return Address(parts["ipv6"] or parts["name"], port)


class _SentinelPool(SentinelConnectionPool, BlockingConnectionPool):  # type: ignore[misc]
    """Waits for a connection where its first parent would fail."""


class _SentinelClient(Redis):
    """Closes its connections to the sentinels too."""

    connection_pool: _SentinelPool

    async def aclose(self, close_connection_pool: bool | None = None) -> None:
        await super().aclose(close_connection_pool)
        await self.connection_pool.sentinel_manager.aclose()
