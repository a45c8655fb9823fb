import asyncio
import hashlib
from importlib.resources import files
from typing import Any

import hiredis
import msgspec
from redis.asyncio import ConnectionPool
from redis.exceptions import NoScriptError, RedisError

from billing.caching.prefixes import WIDTH
from billing.caching.schemas import REMEMBERED_MS
from gateway.admission.operations import DEAF_MS, SILENCE_MS, WINDOW_MS, AdmissionStoreError, Batch, Outcome

STATE_VERSION = 2

_SCRIPT = b"\n".join(
    (files("gateway.admission") / f"{part}.lua").read_bytes() for part in ("state", "leases", "admission")
)
_CONSTANTS = (WINDOW_MS, SILENCE_MS, DEAF_MS, REMEMBERED_MS, WIDTH)
_SCRIPT_ID = hashlib.sha1(_SCRIPT, usedforsecurity=False).hexdigest()
_ANSWER_SECONDS = 3

_encoder = msgspec.msgpack.Encoder()
_decoder = msgspec.msgpack.Decoder(Outcome)


class RedisStore:
    """The admission store that workers share, on any number of hosts.

    A worker has one batch under way at a time and never sends one twice. So this uses a bare connection,
    without the client's pool and retries, which took a fifth of a request's time.
    """

    is_shared = True

    def __init__(self, url: str, installation_id: str) -> None:
        try:
            pool = ConnectionPool.from_url(url, socket_timeout=None, protocol=2)
            self._connection = pool.connection_class(**pool.connection_kwargs)
        except (ValueError, TypeError):
            raise AdmissionStoreError("the Redis URL must look like redis://:password@host:6379/0") from None
        self._keys = [f"saltgate:{installation_id}:{name}:v{STATE_VERSION}" for name in ("admission", "due")]

    @classmethod
    async def check(cls, url: str, installation_id: str) -> None:
        """Raise `AdmissionStoreError` unless Redis runs the script. A batch from nobody changes nothing."""
        store = cls(url, installation_id)
        try:
            await store.apply(Batch(worker_id="", after=0, serial=1, now_ms=0, operations=[]))
        finally:
            await store.close()

    async def apply(self, batch: Batch) -> Outcome:
        arguments = (len(self._keys), *self._keys, _encoder.encode(batch), *_CONSTANTS)
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                try:
                    return await self._call("EVALSHA", _SCRIPT_ID, *arguments)
                except NoScriptError:
                    return await self._call("EVAL", _SCRIPT, *arguments)
        except (RedisError, OSError, msgspec.DecodeError) as error:
            await self.close()
            raise AdmissionStoreError(f"cannot use Redis: {str(error) or 'it does not answer'}") from error

    async def close(self) -> None:
        await self._connection.disconnect(nowait=True)

    async def _call(self, *command: Any) -> Outcome:
        await self._connection.send_packed_command(hiredis.pack_command(command), check_health=False)
        return _decoder.decode(await self._connection.read_response(disable_decoding=True))
