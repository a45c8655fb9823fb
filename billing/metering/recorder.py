import asyncio
import time
from dataclasses import dataclass, field

import structlog
from msgspec.structs import replace

from billing.amounts import Amount
from billing.errors import StoreError
from billing.metering.schemas import UsageRecord
from billing.metering.service import post_usage
from billing.store.database import STALL_SECONDS, Database
from billing.tokens import Tokens

_PATIENCE_SECONDS = 15.0
_RETRY_SECONDS = 0.25

_log = structlog.get_logger()


@dataclass
class _Pending:
    record: UsageRecord
    written: asyncio.Future[None]
    since: float = field(default_factory=time.monotonic)


class UsageRecorder:
    """Group commit: the records that arrive during one write share the next, and its one sync to disk."""

    def __init__(self, database: Database, patience_seconds: float = _PATIENCE_SECONDS) -> None:
        self._database = database
        self._patience_seconds = patience_seconds
        self._pending: list[_Pending] = []  # oldest first
        self._writer: asyncio.Task[None] | None = None

    @property
    def is_stalled(self) -> bool:
        """While this is true, a new request could not be billed."""
        return bool(self._pending) and time.monotonic() - self._pending[0].since > STALL_SECONDS

    async def record(self, record: UsageRecord) -> None:
        """Return once the record is durable.

        If that takes too long, raise `StoreError`. The request has then failed through our fault, and it is
        recorded as that, free of charge, when the database is back.
        """
        pending = _Pending(record, asyncio.get_running_loop().create_future())
        self._pending.append(pending)
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._write_pending())
        await asyncio.shield(pending.written)

    async def close(self) -> None:
        if self._writer:
            self._writer.cancel()
            await asyncio.wait([self._writer])

    async def _write_pending(self) -> None:
        while batch := self._pending.copy():
            try:
                async with self._database.write() as tx:
                    await post_usage(tx, [pending.record for pending in batch])
            except StoreError as error:
                # A connection that broke may have committed first. Posting is idempotent, so just go again.
                self._waive_overdue(error)
                await asyncio.sleep(_RETRY_SECONDS)
            except Exception as error:  # noqa: BLE001  (a fault of ours must not hold up later records)
                _log.error("records cannot be written", exc_info=error)
                self._release(batch, StoreError("the record cannot be written"))
            else:
                self._release(batch, None)

    def _waive_overdue(self, error: StoreError) -> None:
        for pending in self._pending:
            if not pending.written.done() and time.monotonic() - pending.since >= self._patience_seconds:
                pending.record = replace(pending.record, status="failed", tokens=Tokens(), cost=Amount())
                pending.written.set_exception(error)

    def _release(self, batch: list[_Pending], error: StoreError | None) -> None:
        del self._pending[: len(batch)]
        for waiting in (pending.written for pending in batch if not pending.written.done()):
            if error:
                waiting.set_exception(error)
            else:
                waiting.set_result(None)
