import asyncio
from collections import Counter, deque
from contextlib import suppress

import structlog

from saltgate.billing.content.transcripts.schemas import NewTranscript
from saltgate.billing.content.transcripts.service import store_transcripts
from saltgate.billing.core.errors import StoreError
from saltgate.billing.core.store.database import Database
from saltgate.billing.metering.throttling import throttled_write

MOST_BYTES = 64 * 2**20  # that wait in one worker
MOST_BYTES_A_TENANT = MOST_BYTES // 8

_BYTES_BESIDE_CONTENT = 512
_BYTES_AT_ONCE = 2**19
_ROWS_AT_ONCE = 25
_SAVE_SECONDS = 0.25
_CLOSE_SECONDS = 3

_log = structlog.get_logger()


class TranscriptRecorder:
    """Stores transcripts in the background, apart from usage, so that no reply and no bill waits for one.

    They wait in memory and never in the spool. So those that find no room, or whose worker dies, are lost.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiting: dict[str, deque[NewTranscript]] = {}  # by tenant, in the order of their turns
        self._bytes = Counter[str]()
        self._all_bytes = 0
        self._dropped = Counter[str]()

    def add(self, new: NewTranscript) -> None:
        size = _size(new)
        if self._all_bytes + size > MOST_BYTES or self._bytes[new.tenant_id] + size > MOST_BYTES_A_TENANT:
            self._dropped[new.tenant_id] += 1
        else:
            self._waiting.setdefault(new.tenant_id, deque()).append(new)
            self._count(new.tenant_id, size)

    async def save(self) -> None:
        """Store all that wait, in a small transaction for each tenant in turn."""
        while self._waiting:
            self._report_dropped()
            tenant_id, waiting = next(iter(self._waiting.items()))
            self._waiting[tenant_id] = self._waiting.pop(tenant_id)
            await self._store(tenant_id, batch := _first_of(waiting))
            self._count(tenant_id, -sum(_size(waiting.popleft()) for _ in batch))
            if not waiting:
                del self._waiting[tenant_id], self._bytes[tenant_id]
        self._report_dropped()

    async def keep_saving(self) -> None:
        while True:
            await asyncio.sleep(_SAVE_SECONDS)
            with suppress(StoreError):  # the catalog reports an outage
                await self.save()

    async def close(self) -> None:
        """Store what still waits, if that is quick. Call it once `keep_saving` has stopped."""
        with suppress(StoreError, TimeoutError):
            await asyncio.wait_for(self.save(), _CLOSE_SECONDS)
        self._dropped.update({tenant_id: len(waiting) for tenant_id, waiting in self._waiting.items()})
        self._report_dropped()

    async def _store(self, tenant_id: str, batch: list[NewTranscript]) -> None:
        try:
            async with throttled_write(self._database) as tx:
                await store_transcripts(tx, tenant_id, batch)
        except StoreError:
            raise
        except Exception as error:  # noqa: BLE001  (its message may quote a row, so only its type is logged)
            _log.error("storing transcripts failed", tenant=tenant_id, cause=type(error).__name__)

    def _count(self, tenant_id: str, size: int) -> None:
        self._bytes[tenant_id] += size
        self._all_bytes += size

    def _report_dropped(self) -> None:
        while self._dropped:
            tenant_id, count = self._dropped.popitem()
            _log.warning("transcripts were dropped", tenant=tenant_id, count=count)


def _first_of(waiting: deque[NewTranscript]) -> list[NewTranscript]:
    batch: list[NewTranscript] = []
    for one in waiting:
        batch.append(one)
        if len(batch) == _ROWS_AT_ONCE or sum(map(_size, batch)) >= _BYTES_AT_ONCE:
            break
    return batch


def _size(new: NewTranscript) -> int:
    return len(new.content) + _BYTES_BESIDE_CONTENT
