import asyncio
from collections.abc import Mapping
from datetime import datetime, timedelta

import structlog

from billing.outbox import repository
from billing.outbox.schemas import DeliveryError, Handler, Message, Topic
from billing.store.database import Database

_AT_ONCE = 100
_WORK_SECONDS = 120
_LEASE = timedelta(seconds=_WORK_SECONDS + 60)  # after which a dead worker's message is taken over
_LONGEST_WAIT = timedelta(hours=1)

_log = structlog.get_logger()


class Courier:
    """Works through the messages of some topics. Any number may run: each message is with one at a time."""

    def __init__(self, database: Database, handlers: Mapping[Topic, Handler]) -> None:
        self._database = database
        self._handlers = handlers

    async def deliver_due(self) -> None:
        async with self._database.read() as tx:
            due = await repository.due_ids(tx, list(self._handlers), _AT_ONCE)
        for message_id in due:
            async with self._database.write() as tx:
                message = await repository.lease(tx, message_id, tx.now + _LEASE)
            if message:
                outcome = await self._try(message)
                async with self._database.write() as tx:
                    await repository.release(tx, message, *outcome)

    async def _try(self, message: Message) -> tuple[datetime | None, DeliveryError | None]:
        try:
            async with asyncio.timeout(_WORK_SECONDS):
                return await self._handlers[message.topic](message), None
        except DeliveryError as error:
            failure = error
        except TimeoutError:
            failure = DeliveryError(f"not done within {_WORK_SECONDS} seconds")
        except Exception as error:  # noqa: BLE001  (one message must not hold up the rest)
            _log.error("a delivery broke", topic=message.topic, subject=message.subject, exc_info=error)
            failure = DeliveryError(f"{type(error).__name__}: {error}")
        _log.warning("a delivery failed", topic=message.topic, subject=message.subject, cause=str(failure))
        wait = min(timedelta(seconds=2 << min(message.failures, 20)), _LONGEST_WAIT)
        return self._database.clock() + wait, failure
