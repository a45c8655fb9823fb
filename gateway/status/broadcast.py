"""Asks every worker of the installation a question, over Redis's Pub/Sub. It costs nothing until one asks."""

import asyncio
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import msgspec
import structlog
from redis.asyncio import Connection
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import NoPermissionError

from saltgate.gateway.redis_servers.pipeline import Pipeline
from saltgate.gateway.redis_servers.primaries import Primaries, primaries_of
from saltgate.gateway.redis_servers.sharding import slot_of
from saltgate.gateway.redis_servers.url import FAILURES, Address, RedisUrl

_ANSWER_SECONDS = 2
_PING_SECONDS = 5
_REFUSED_SECONDS = 300
_TAG = "status"

_log = structlog.get_logger()


class Answers(NamedTuple):
    """Unless it `is_complete`, a worker stayed silent or Redis is out of reach."""

    bodies: list[bytes]
    is_complete: bool


class _Message(msgspec.Struct, array_like=True):
    question_id: str
    sender: str
    body: bytes


class Broadcast:
    """`answer` gives this worker's answer to a question. Without Redis there is no other worker.

    On a cluster all listen at the primary of one slot, because a node counts only its own listeners.
    """

    def __init__(
        self, redis_url: str | None, installation_id: str, worker_id: str, answer: Callable[[bytes], bytes]
    ) -> None:
        self._primaries = primaries_of(RedisUrl.parse(redis_url)) if redis_url else None
        is_cluster = self._primaries and self._primaries.url.kind == "cluster"
        self._subscribe, self._publish = (
            ("SSUBSCRIBE", "SPUBLISH") if is_cluster else ("SUBSCRIBE", "PUBLISH")
        )
        self._everyone = f"saltgate:{installation_id}:{f'{{{_TAG}}}' if is_cluster else _TAG}:v1"
        self._own = f"{self._everyone}:{worker_id}"
        self._answer = answer
        self._publisher: Callable[[], Pipeline] | None = None  # while it listens
        self._is_stalled = False  # Redis let a question time out, and has answered no ping since
        self._awaited: dict[str, asyncio.Queue[bytes]] = {}

    async def ask(self, question: bytes) -> Answers:
        bodies = [self._answer(question)]
        if not self._publisher or self._is_stalled:
            return Answers(bodies, is_complete=self._primaries is None)
        asked = _Message(secrets.token_hex(8), self._own, question)
        answers = self._awaited[asked.question_id] = asyncio.Queue()
        listeners = 0
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                listeners = await self._send(self._everyone, asked)
                while len(bodies) < listeners:
                    bodies.append(await answers.get())
        except FAILURES as error:
            self._is_stalled = isinstance(error, TimeoutError) and not listeners
            return Answers(bodies, is_complete=False)
        finally:
            del self._awaited[asked.question_id]
        return Answers(bodies, is_complete=listeners > 0)

    async def listen(self) -> None:
        """Answer the others, until the primary is lost. The admission store reports Redis's outages."""
        if self._primaries is None:
            return await asyncio.Future()
        try:
            await self._listen_at(self._primaries, await self._primaries.locate(slot_of(_TAG)))
        except NoPermissionError:
            _log.warning("other workers cannot be asked for their state: give Redis's user &saltgate:*")
            await asyncio.sleep(_REFUSED_SECONDS)
        except FAILURES:
            await self._primaries.close()

    async def close(self) -> None:
        if self._primaries:
            await self._primaries.close()

    async def _listen_at(self, primaries: Primaries, address: Address | None) -> None:
        channels = primaries.url.connection(address)
        try:
            async with asyncio.timeout(_PING_SECONDS):
                await channels.send_command(self._subscribe, self._own, self._everyone)
                await channels.read_response()
            self._publisher, self._is_stalled = partial(primaries.at, address), False
            while await self._take_messages(channels):
                self._is_stalled = False
                with suppress(*FAILURES):  # the primary serves on without its sentinels
                    if await primaries.locate(slot_of(_TAG)) != address:
                        return
        finally:
            self._publisher = None
            await channels.disconnect(nowait=True)

    async def _take_messages(self, channels: Connection) -> bool:
        """For some seconds. Returns false if the channels have moved to another node."""
        ping_at, has_pinged = time.monotonic() + _PING_SECONDS, False
        while True:
            if not has_pinged and time.monotonic() >= ping_at:
                has_pinged = True  # or a connection that has died in silence would never be noticed
                await channels.send_command("PING")
            async with asyncio.timeout(2 * _PING_SECONDS):
                seconds = None if has_pinged else max(ping_at - time.monotonic(), 0.01)
                match await channels.read_response(timeout=seconds):
                    case [b"message" | b"smessage", channel, data]:
                        await self._take(channel.decode(), msgspec.msgpack.decode(data, type=_Message))
                    case [b"pong" | b"sunsubscribe" as kind, *_]:
                        return bool(kind == b"pong")

    async def _take(self, channel: str, message: _Message) -> None:
        if channel == self._own:
            if answers := self._awaited.get(message.question_id):
                answers.put_nowait(message.body)
        elif message.sender != self._own:
            await self._send(
                message.sender, _Message(message.question_id, self._own, self._answer(message.body))
            )

    async def _send(self, channel: str, message: _Message) -> int:
        """Returns how many heard it."""
        publisher = self._publisher
        assert publisher is not None
        command = self._publish, channel, msgspec.msgpack.encode(message)
        try:
            return int(await publisher().call(*command))
        except RedisConnectionError:  # the server has closed it while it lay idle
            return int(await publisher().call(*command))
