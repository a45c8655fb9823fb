"""The admission store on Redis, which workers share across hosts. Its logic is in `lua/`."""

import asyncio
from collections.abc import Sequence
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
from saltgate.gateway.admission.adoption import adopt
from saltgate.gateway.admission.operations import AdmissionStoreError, BatchResult, OperationBatch
from saltgate.gateway.redis_servers.pipeline import Pipeline
from saltgate.gateway.redis_servers.primaries import ClusterPrimaries, Primaries, primaries_of
from saltgate.gateway.redis_servers.sharding import hash_tag, slot_of
from saltgate.gateway.redis_servers.url import FAILURES, RedisUrl, RedisUrlError

_SHA = sha1(script.SCRIPT.encode(), usedforsecurity=False).hexdigest()
_PAUSES = (0, 0, 0.005, 0.01, 0.02) + (0.05,) * 100  # while a slot moves, or the cluster elects a primary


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
        self._run_script = "EVALSHA", _SHA, len(self._keys), *self._keys
        self._server: Pipeline | None = None
        self._adopted_on: Pipeline | None = None
        self._is_doubted = False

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
        nothing = OperationBatch(worker_id="", after=0, serial=1, now_ms=0, operations=[])
        results = await asyncio.gather(*(store.apply(nothing) for store in stores), return_exceptions=True)
        failures = {shard: one for shard, one in enumerate(results) if isinstance(one, BaseException)}
        if len(failures) == len(stores):
            raise failures[0]
        return failures

    async def apply(self, batch: OperationBatch) -> BatchResult:
        answer = await self._call(*self._run_script, script.encode(batch))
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
        await self._call("UNLINK", *self._keys)
        await self.close()

    async def close(self) -> None:
        await self.primaries.close()

    async def _call(self, *command: Any) -> Any:
        try:
            if self._is_doubted:
                await self._leave_server()
            return await self._call_the_primary(command)
        except FAILURES as error:
            self.identity = ""
            await self._leave_server()
            cause = str(error) or "it does not answer"
            if isinstance(error, MovedError | ClusterCrossSlotError) and self.primaries.url.kind != "cluster":
                cause = "it is part of a cluster, so its URL must begin with redis+cluster://"
            raise AdmissionStoreError(f"cannot use Redis: {cause}") from error

    async def _call_the_primary(self, command: tuple[Any, ...]) -> Any:
        """Sends the command again only after an error which says that it was not applied."""
        moved_from, pauses = None, iter(_PAUSES)
        while True:
            try:
                if not (server := self._server) or server.is_closed:
                    server = self._server = await self.primaries.serving(self.slot)
                if server is not self._adopted_on:
                    self.identity = await adopt(server, self._keys, moved_from)
                    self._adopted_on = server
                return await server.call(*command)
            except (NoScriptError, AskError, TryAgainError, ClusterDownError) as refusal:
                if (pause := next(pauses, None)) is None:
                    raise
                if isinstance(refusal, MovedError):
                    moved_from = moved_from or self._server
                await self._prepare_to_repeat(refusal)
                await asyncio.sleep(pause)

    async def _prepare_to_repeat(self, refusal: RedisError) -> None:
        """An ASK is waited out: while a slot moves, its new node refuses a script that lacks either key."""
        if self._server and isinstance(refusal, NoScriptError):
            await self._server.call("SCRIPT", "LOAD", script.SCRIPT)
        elif self._server and isinstance(refusal, MovedError):
            if not isinstance(self.primaries, ClusterPrimaries):
                raise refusal
            self._server, self._adopted_on = self.primaries.redirected(self._server, refusal), None
        elif isinstance(refusal, ClusterDownError):
            self._server = self._adopted_on = None

    async def _leave_server(self) -> None:
        server, self._server, self._adopted_on, self._is_doubted = self._server, None, None, False
        if server:
            await self.primaries.doubt(server)


def _primaries_at(url: str) -> Primaries:
    try:
        return primaries_of(RedisUrl.parse(url))
    except RedisUrlError as error:
        raise AdmissionStoreError(str(error)) from None
