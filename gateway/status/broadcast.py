"""Asks every worker of the installation a question, over Redis's Pub/Sub. It costs nothing until one asks."""

import asyncio
import secrets
from collections.abc import Callable
from typing import NamedTuple

import msgspec
import structlog
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.client import PubSub
from redis.exceptions import NoPermissionError, RedisError

_ANSWER_SECONDS = 2
_PING_SECONDS = 5
_REFUSED_SECONDS = 300
_CONNECTIONS = 4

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
    """`answer` gives this worker's answer to a question. Without Redis there is no other worker."""

    def __init__(
        self, redis_url: str | None, installation_id: str, worker_id: str, answer: Callable[[bytes], bytes]
    ) -> None:
        self._redis = None
        if redis_url:
            pool = BlockingConnectionPool.from_url(redis_url, max_connections=_CONNECTIONS, protocol=2)
            self._redis = Redis.from_pool(pool)
        self._everyone = f"saltgate:{installation_id}:status:v1"
        self._own = f"{self._everyone}:{worker_id}"
        self._answer = answer
        self._is_listening = False
        self._awaited: dict[str, asyncio.Queue[bytes]] = {}

    async def ask(self, question: bytes) -> Answers:
        bodies = [self._answer(question)]
        if not (self._redis and self._is_listening):
            return Answers(bodies, is_complete=self._redis is None)
        asked = _Message(secrets.token_hex(8), self._own, question)
        answers = self._awaited[asked.question_id] = asyncio.Queue()
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                listeners = await self._redis.publish(self._everyone, msgspec.msgpack.encode(asked))
                while len(bodies) < listeners:
                    bodies.append(await answers.get())
        except (RedisError, OSError):  # which a timeout is
            return Answers(bodies, is_complete=False)
        finally:
            del self._awaited[asked.question_id]
        return Answers(bodies, is_complete=True)

    async def listen(self) -> None:
        """Answer the others, until the connection is lost. The admission store reports Redis's outages."""
        if self._redis is None:
            return await asyncio.Future()
        try:
            async with self._redis.pubsub() as channels:
                async with asyncio.timeout(_PING_SECONDS):
                    await channels.subscribe(self._own, self._everyone)
                while True:
                    async with asyncio.timeout(2 * _PING_SECONDS):
                        await self._take_message(self._redis, channels)
        except NoPermissionError:
            self._is_listening = False
            _log.warning("other workers cannot be asked for their state: give Redis's user &saltgate:*")
            await asyncio.sleep(_REFUSED_SECONDS)
        except (RedisError, OSError):
            self._is_listening = False

    async def close(self) -> None:
        if self._redis:
            await self._redis.aclose()

    async def _take_message(self, redis: Redis, channels: PubSub) -> None:
        if (received := await channels.get_message(timeout=_PING_SECONDS)) is None:
            await channels.ping()  # or a connection that has died in silence would never be noticed
            received = await channels.get_message(timeout=None)
        self._is_listening = True
        if not received or received["type"] != "message":
            return
        message = msgspec.msgpack.decode(received["data"], type=_Message)
        if received["channel"] == self._own.encode():
            if answers := self._awaited.get(message.question_id):
                answers.put_nowait(message.body)
        elif message.sender != self._own:
            reply = _Message(message.question_id, self._own, self._answer(message.body))
            await redis.publish(message.sender, msgspec.msgpack.encode(reply))
