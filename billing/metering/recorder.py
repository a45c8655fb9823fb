import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from saltgate.billing.core.errors import StoreError
from saltgate.billing.core.outage import Outage
from saltgate.billing.core.store.database import Database
from saltgate.billing.metering.replay import REPLAY_BATCH, replay
from saltgate.billing.metering.schemas import Posting
from saltgate.billing.metering.service import commit_usage
from saltgate.billing.metering.spending import Spending
from saltgate.billing.metering.spool import Spool

_COMMIT_SECONDS = 2.0  # after which the spool takes over
_PATIENCE_SECONDS = 15.0
_RETRY_SECONDS = 0.25

PostedListener = Callable[[Sequence[Posting], Spending, bool], None]
"""Takes the postings, the totals after them, and whether they came from the spool."""


@dataclass
class _Pending:
    posting: Posting
    durable: asyncio.Future[bool]
    since: float = field(default_factory=time.monotonic)


class UsageRecorder:
    """Makes postings durable: in the database, or in the spool until the database is back.

    Those that arrive during one write share the next, and its one sync to disk. Posting is idempotent, so a
    write whose outcome is unknown is simply spooled as well. `on_posted` hears of each posting that has
    reached the database, by either way.
    """

    def __init__(
        self,
        database: Database,
        spool: Spool,
        on_posted: PostedListener,
        patience_seconds: float = _PATIENCE_SECONDS,
    ) -> None:
        self.database_outage = Outage("writing to the database")
        self.spool_outage = Outage("writing to the spool")
        self._database = database
        self._spool = spool
        self._on_posted = on_posted
        self._patience_seconds = patience_seconds
        self._pending: list[_Pending] = []  # oldest first
        self._spooled: list[Posting] = []
        self._spooling = asyncio.Lock()
        self._writer: asyncio.Task[None] | None = None
        self._overtaken: asyncio.Task[None] | None = None  # a writer whose commit took too long

    @property
    def spooled_count(self) -> int:
        return len(self._spooled)

    async def record(self, posting: Posting) -> bool:
        """Return once the posting is durable: true if it is in the database, and false if in the spool.

        If neither takes it in time, raise `StoreError`. The request has then failed through our fault, and
        it is recorded as that, free of charge, when one of them works again.
        """
        pending = _Pending(posting, asyncio.get_running_loop().create_future())
        self._pending.append(pending)
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._write_pending())
        return await pending.durable

    async def keep_replaying(self) -> None:
        while True:
            await asyncio.sleep(_RETRY_SECONDS)
            try:
                await self._replay_spooled()
            except StoreError as error:
                self.database_outage.begin(error)
            except OSError as error:
                self.spool_outage.begin(error)

    async def close(self) -> None:
        for task in filter(None, (self._writer, self._overtaken)):
            task.cancel()
            await asyncio.wait([task], timeout=_COMMIT_SECONDS)

    async def _write_pending(self) -> None:
        while batch := self._pending.copy():
            postings = [pending.posting for pending in batch]
            spending = await self._try_database(postings)
            if asyncio.current_task() is not self._writer:
                return
            if spending is None and not await self._try_spool(postings):
                self._waive_overdue()
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            del self._pending[: len(batch)]
            if spending is not None:
                self._on_posted(postings, spending, False)
            for pending in batch:
                if not pending.durable.done():
                    pending.durable.set_result(spending is not None)

    async def _try_database(self, postings: list[Posting]) -> Spending | None:
        if (self.database_outage and not self.spool_outage) or (
            self._overtaken and not self._overtaken.done()
        ):
            return None  # replaying finds out when it is back, and makes no request wait for that
        deadline = asyncio.get_running_loop().call_later(_COMMIT_SECONDS, self._overtake)
        try:
            spending = await commit_usage(self._database, postings)
        except Exception as error:  # noqa: BLE001  (whatever it is, the spool keeps them)
            if asyncio.current_task() is self._writer:
                self.database_outage.begin(error)
            return None
        finally:
            deadline.cancel()
        self.database_outage.end()
        self.spool_outage.end()
        return spending

    def _overtake(self) -> None:
        """Start a new writer beside a slow commit. Cancelling it would wait on its silent connection."""
        self.database_outage.begin(f"no commit within {_COMMIT_SECONDS:g} s")
        self._overtaken, self._writer = self._writer, asyncio.create_task(self._write_pending())

    async def _try_spool(self, postings: list[Posting]) -> bool:
        async with self._spooling:
            try:
                await asyncio.to_thread(self._spool.append, postings)
            except OSError as error:
                self.spool_outage.begin(error)
                return False
            self._spooled += postings
        self.spool_outage.end()
        return True

    async def _replay_spooled(self) -> None:
        while postings := self._spooled[:REPLAY_BATCH]:
            spending = await replay(self._database, self._spool, postings)
            self.database_outage.end()
            self._on_posted(postings, spending, True)
            async with self._spooling:
                if len(self._spooled) == len(postings):
                    await asyncio.to_thread(self._spool.clear)
                del self._spooled[: len(postings)]
            self.spool_outage.end()

    def _waive_overdue(self) -> None:
        for pending in self._pending:
            if not pending.durable.done() and time.monotonic() - pending.since >= self._patience_seconds:
                pending.posting = Posting(pending.posting.record.waived())
                pending.durable.set_exception(StoreError("neither the database nor the spool takes records"))
