import asyncio
from collections.abc import Mapping
from datetime import datetime, timedelta

import structlog

from saltgate.billing.core.store.database import Database
from saltgate.billing.outbox import messages
from saltgate.billing.outbox.messages import DeliveryError, Handler, OutboxMessage, Topic

_AT_ONCE = 100
_WORK_SECONDS = 120
_CLAIM_DURATION = timedelta(seconds=_WORK_SECONDS + 60)  # after which a dead worker's message is taken over
_LONGEST_WAIT = timedelta(hours=1)

_log = structlog.get_logger()


class Dispatcher:
    """Delivers the due messages of some topics. Any number may run: each message is with one at a time."""

    def __init__(self, database: Database, handlers: Mapping[Topic, Handler]) -> None:
        self._database = database
        self._handlers = handlers

    async def deliver_due(self) -> None:
        async with self._database.poll() as tx:
            due = await messages.due_ids(tx, list(self._handlers), _AT_ONCE)
        for message_id in due:
            await self.deliver(message_id)

    async def deliver(self, message_id: str) -> None:
        """Try a message, unless another worker has it."""
        async with self._database.write() as tx:
            message = await messages.claim(tx, message_id, tx.now + _CLAIM_DURATION)
        if message:
            outcome = await self._try(message)
            async with self._database.write() as tx:
                await messages.release(tx, message, *outcome)

    async def _try(self, message: OutboxMessage) -> tuple[datetime | None, DeliveryError | None]:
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
