from importlib.resources import files

import msgspec
from redis import RedisError
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from gateway.admission.operations import SILENCE_MS, WINDOW_MS, AdmissionStoreError, Batch, Outcome

STATE_VERSION = 1

_SCRIPT = (files("gateway.admission") / "admission.lua").read_text()
_ANSWER_SECONDS = 3

_encoder = msgspec.msgpack.Encoder()
_decoder = msgspec.msgpack.Decoder(Outcome)


class RedisStore:
    """The admission store that workers share, on any number of hosts."""

    is_shared = True

    def __init__(self, url: str, installation_id: str) -> None:
        try:
            # A batch is never sent twice: after any error its worker joins again.
            self._redis = Redis.from_url(
                url,
                socket_timeout=_ANSWER_SECONDS,
                socket_connect_timeout=_ANSWER_SECONDS,
                retry=Retry(NoBackoff(), 0),
            )
        except ValueError:
            raise AdmissionStoreError("the Redis URL must look like redis://:password@host:6379/0") from None
        self._script = self._redis.register_script(_SCRIPT)
        self._keys = [f"saltgate:{installation_id}:admission:v{STATE_VERSION}"]

    @classmethod
    async def check(cls, url: str, installation_id: str) -> None:
        """Raise `AdmissionStoreError` unless Redis runs the script. A batch from nobody changes nothing."""
        store = cls(url, installation_id)
        try:
            await store.apply(Batch(worker_id="", after=0, serial=1, now_ms=0, operations=[]))
        finally:
            await store.close()

    async def apply(self, batch: Batch) -> Outcome:
        try:
            answer = await self._script(self._keys, [_encoder.encode(batch), WINDOW_MS, SILENCE_MS])
        except (RedisError, OSError, TypeError) as error:  # the last for an unknown option in the URL
            raise AdmissionStoreError(f"cannot use Redis: {error}") from error
        return _decoder.decode(answer)

    async def close(self) -> None:
        await self._redis.aclose()
