import asyncio
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from redis.asyncio import Connection
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import ResponseError

from saltgate.gateway.redis_servers.url import FAILURES

_ANSWER_SECONDS = 3
_UNANSWERED = object()


@dataclass(slots=True)
class _Call:
    command: tuple[Any, ...]
    answer: Any = _UNANSWERED


class Pipeline:
    """One connection, held, on which the commands that wait together go out in one write.

    It never connects a second time, so all its answers are from one process. If it `gathers`, a command
    first lets the other tasks that are ready add theirs.
    """

    def __init__(
        self, connection: Connection, *, gathers: bool = False, answer_seconds: float = _ANSWER_SECONDS
    ) -> None:
        self.is_closed = self.has_answered = False
        self._connection = connection
        self._gathers = gathers
        self._answer_seconds = answer_seconds
        self._waiting: list[_Call] = []
        self._exchanging = asyncio.Lock()

    async def call(self, *command: Any) -> Any:
        """The command's answer. After any failure but a `ResponseError`, it may have been applied or not."""
        self._waiting.append(call := _Call(command))
        if self._gathers:
            await asyncio.sleep(0)
        async with self._exchanging:
            if call.answer is _UNANSWERED and not self.is_closed:
                await self._exchange()
        if call.answer is _UNANSWERED:
            raise RedisConnectionError("the connection was lost")
        if isinstance(call.answer, ResponseError):
            raise call.answer
        return call.answer

    async def close(self) -> None:
        self.is_closed = True
        with suppress(*FAILURES):
            await self._connection.disconnect(nowait=True)

    async def _exchange(self) -> None:
        calls, self._waiting, connection = self._waiting, [], self._connection
        try:
            async with asyncio.timeout(self._answer_seconds):
                packed = connection.pack_commands([call.command for call in calls])
                await connection.send_packed_command(packed, check_health=False)
                for call in calls:
                    try:
                        call.answer = await connection.read_response()
                    except ResponseError as refusal:
                        call.answer = refusal
        except BaseException:
            await self.close()
            raise
        self.has_answered = True
