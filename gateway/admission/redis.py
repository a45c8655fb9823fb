"""The admission store on Redis, which workers share across hosts. Its logic is in `lua/`."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from hashlib import sha1
from typing import Any, Self

import msgspec
from redis.exceptions import (
    AskError,
    ClusterCrossSlotError,
    ClusterDownError,
    MovedError,
    NoScriptError,
    RedisError,
    TryAgainError,
)

from saltgate.gateway.admission import script
from saltgate.gateway.admission.adoption import Adoption
from saltgate.gateway.admission.operations import AdmissionStoreError, BatchResult, OperationBatch
from saltgate.gateway.redis_servers.pipeline import Pipeline
from saltgate.gateway.redis_servers.primaries import ClusterPrimaries, Primaries, primaries_of
from saltgate.gateway.redis_servers.program import Program
from saltgate.gateway.redis_servers.sharding import hash_tag, slot_of
from saltgate.gateway.redis_servers.url import FAILURES, RedisUrl, RedisUrlError

_PAUSES = (0, 0, 0, 0.005, 0.01, 0.02) + (0.05,) * 100  # while a slot moves, or the cluster elects a primary
_MOVE_MS = 3000  # after a longer silence, a slot may have moved and its new node have failed over as well

_Request = Callable[[Pipeline], Awaitable[Any]]


class RedisStore:
    """One shard. It applies each batch with one call of a script. Every failure is an `AdmissionStoreError`.

    Its `identity` is the same for all who share it, by whatever address, until it is emptied or fails over.
    That is empty while it is out of reach.
    """

    is_shared = True

    def __init__(self, servers: str | Primaries, place: str, shard: int = 0) -> None:
        self.primaries = _primaries_at(servers) if isinstance(servers, str) else servers
        self.identity = ""
        url = self.primaries.url
        self.slot = slot_of(tag := hash_tag(shard, url.shards))
        prefix = f"saltgate:{place}:{{{tag}}}" if url.kind == "cluster" else f"saltgate:{place}"
        self._keys = [f"{prefix}:{name}:v{script.STATE_VERSION}" for name in ("admission", "due")]
        self._adoption = Adoption(self._keys)
        self._sha = ""
        self._server: Pipeline | None = None
        self._adopted_on: Pipeline | None = None
        self._is_doubted = False
        self._applied_ms = 0

    @classmethod
    def shards(cls, url: str, place: str) -> list[Self]:
        """All of them, which share their connections."""
        primaries = _primaries_at(url)
        return [cls(primaries, place, shard) for shard in range(primaries.url.shards)]

    @classmethod
    async def check(cls, url: str, place: str) -> None:
        """Raise `AdmissionStoreError` unless some shard runs the script."""
        stores = cls.shards(url, place)
        try:
            await cls.try_all(stores)
        finally:
            await stores[0].close()

    @classmethod
    async def try_all(cls, stores: Sequence[Self]) -> dict[int, BaseException]:
        """The errors of the shards that do not run the script. If none does, the first is raised."""
        results = await asyncio.gather(*(one._call(one._try) for one in stores), return_exceptions=True)
        failures = {shard: one for shard, one in enumerate(results) if isinstance(one, BaseException)}
        if len(failures) == len(stores):
            raise failures[0]
        return failures

    async def apply(self, batch: OperationBatch) -> BatchResult:
        encoded = script.encode(batch)
        answer = await self._call(
            lambda server: server.call("EVALSHA", self._sha, len(self._keys), *self._keys, encoded),
            follows_move=batch.now_ms < self._applied_ms + _MOVE_MS,
        )
        self._applied_ms = batch.now_ms
        try:
            result = script.decode(answer)
        except msgspec.DecodeError as error:
            raise AdmissionStoreError(f"cannot use Redis: {error}") from error
        if result.lost or batch.join:  # it may have been emptied, and with that have lost its identity
            self._adopted_on = None
        return result

    def doubt_primary(self) -> None:
        """Look for the primary anew before the next batch."""
        self._is_doubted = True

    async def delete(self) -> None:
        """Remove the shard's keys, and close the connections."""
        await self._call(lambda server: server.call("UNLINK", *self._keys))
        await self.close()

    async def close(self) -> None:
        await self.primaries.close()

    @property
    def _script(self) -> bytes:
        """Only the process that has adopted the state has it, which tells of a failover behind a proxy."""
        return b"%b-- %b" % (script.SCRIPT.encode(), self._adoption.mark)

    async def _try(self, server: Pipeline) -> None:
        """It runs the plain script, since Redis would keep one of `_script`'s kind for each trial."""
        if self.primaries.url.kind != "server" and (program := await Program.of(server)).replicates_scripts:
            raise RedisError(f"{program} would hide a failover's lost writes; use 7 or later")
        nothing = OperationBatch(worker_id="", after=0, serial=1, now_ms=0, operations=[])
        sha = await server.call("SCRIPT", "LOAD", script.SCRIPT)
        await server.call("EVALSHA", sha, len(self._keys), *self._keys, script.encode(nothing))

    async def _call(self, request: _Request, *, follows_move: bool = False) -> Any:
        try:
            if self._is_doubted:
                await self._leave_server()
            return await self._call_the_primary(request, follows_move)
        except FAILURES as error:
            self.identity = ""
            await self._leave_server()
            cause = str(error) or "it does not answer"
            if isinstance(error, MovedError | ClusterCrossSlotError) and self.primaries.url.kind != "cluster":
                cause = "it is part of a cluster, so its URL must begin with redis+cluster://"
            elif isinstance(error, AskError | TryAgainError) and not isinstance(error, MovedError):
                cause = (
                    f"slot {self.slot} is half moved; if its move has stopped, run redis-cli --cluster fix"
                )
            raise AdmissionStoreError(f"cannot use Redis: {cause}") from error

    async def _call_the_primary(self, request: _Request, follows_move: bool) -> Any:
        """Sends the request again only after an error which says that it was not applied."""
        owner, moved_from, lacks_script = self._server if follows_move else None, None, False
        pauses = iter(_PAUSES)
        while True:
            try:
                if not (server := self._server) or server.is_closed:
                    server = self._server = await self.primaries.serving(self.slot)
                if lacks_script or server is not self._adopted_on:
                    self.identity = await self._adoption.adopt(server, moved_from)
                    self._sha = sha1(self._script, usedforsecurity=False).hexdigest()
                    self._adopted_on = server
                if lacks_script:
                    await server.call("SCRIPT", "LOAD", self._script)
                return await request(server)
            except (NoScriptError, AskError, TryAgainError, ClusterDownError) as refusal:
                if (pause := next(pauses, None)) is None:
                    raise
                lacks_script = isinstance(refusal, NoScriptError)
                if isinstance(refusal, MovedError | ClusterDownError):
                    moved_from = owner if isinstance(refusal, MovedError) and self._server is owner else None
                    self._look_elsewhere(refusal)
                # An ASK is waited out: while a slot moves, its new node refuses a script that lacks a key.
                await asyncio.sleep(pause)

    def _look_elsewhere(self, refusal: MovedError | ClusterDownError) -> None:
        if not isinstance(self.primaries, ClusterPrimaries):
            raise refusal
        source, self._server, self._adopted_on = self._server, None, None
        if source and isinstance(refusal, MovedError):
            self._server = self.primaries.redirected(source, refusal)

    async def _leave_server(self) -> None:
        server, self._server, self._adopted_on, self._is_doubted = self._server, None, None, False
        if server:
            await self.primaries.doubt(server)


def _primaries_at(url: str) -> Primaries:
    try:
        return primaries_of(RedisUrl.parse(url))
    except RedisUrlError as error:
        raise AdmissionStoreError(str(error)) from None
