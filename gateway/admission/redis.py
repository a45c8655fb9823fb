"""The admission store on Redis, which workers share across hosts. Its logic is in `lua/`."""

import asyncio
import re
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import msgspec
from redis.asyncio import ConnectionPool, Redis
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError, ResponseError

from saltgate.gateway.admission import script
from saltgate.gateway.admission.operations import AdmissionStoreError, BatchResult, OperationBatch

_ANSWER_SECONDS = 3
# No URL can change these. A batch whose answer was lost may have been applied, so it is never sent again.
_FIXED_OPTIONS = {"retry": Retry(NoBackoff(), 0), "decode_responses": False}


class RedisStore:
    """Applies each batch with one call of a script. Every failure is an `AdmissionStoreError`."""

    is_shared = True

    def __init__(self, url: str, installation_id: str) -> None:
        try:
            options: dict[str, Any] = {
                "protocol": 2,
                "socket_timeout": None,
                **parse_url(url),
                **_FIXED_OPTIONS,
            }
            pool = ConnectionPool(**options)
            pool.connection_class(**pool.connection_kwargs)  # which checks the options, and does not connect
        except (ValueError, TypeError, RedisError) as error:
            if unknown := re.search(r"keyword argument ('\w+')", str(error)):
                raise AdmissionStoreError(f"the Redis URL has the unknown option {unknown[1]}") from None
            raise AdmissionStoreError("the Redis URL must look like redis://:password@host:6379/0") from None
        self._redis = Redis.from_pool(pool)
        self._script = self._redis.register_script(script.SCRIPT)
        self._keys = [
            f"saltgate:{installation_id}:{name}:v{script.STATE_VERSION}" for name in ("admission", "due")
        ]

    @classmethod
    async def check(cls, url: str, installation_id: str) -> None:
        """Raise `AdmissionStoreError` unless Redis runs the script. A batch from nobody changes nothing."""
        store = cls(url, installation_id)
        try:
            await store.apply(OperationBatch(worker_id="", after=0, serial=1, now_ms=0, operations=[]))
        finally:
            await store.close()

    async def apply(self, batch: OperationBatch) -> BatchResult:
        async with self._answering():
            return script.decode(await self._script(self._keys, [script.encode(batch)]))

    async def identity(self) -> str:
        """An id that is the same for all who share this store, by whatever address, until it is emptied."""
        async with self._answering():
            await self._redis.hsetnx(self._keys[0], "identity", secrets.token_hex(8))
            found = await self._redis.hget(self._keys[0], "identity")
        if not isinstance(found, bytes):
            raise AdmissionStoreError("cannot use Redis: it is being emptied")
        return found.decode()

    async def server_info(self) -> dict[str, Any]:
        """The answer to INFO. It is empty for a user without that command, which serving does not need."""
        async with self._answering():
            with suppress(ResponseError):
                return await self._redis.info()
        return {}

    async def delete(self) -> None:
        """Remove the store's keys, and close it."""
        async with self._answering():
            await self._redis.unlink(*self._keys)
        await self.close()

    async def close(self) -> None:
        with suppress(RedisError):
            await self._redis.aclose()

    @asynccontextmanager
    async def _answering(self) -> AsyncIterator[None]:
        """Set a deadline, and disconnect after a failure: the address may lead to another primary by then."""
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                yield
        except (RedisError, OSError, msgspec.DecodeError) as error:
            with suppress(RedisError):
                await self._redis.connection_pool.disconnect(inuse_connections=False)
            raise AdmissionStoreError(f"cannot use Redis: {str(error) or 'it does not answer'}") from error
