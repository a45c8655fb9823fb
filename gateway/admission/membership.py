"""Keeps the admission store true to the database, through its own failures and the deaths of workers."""

import asyncio
from collections import defaultdict
from collections.abc import Collection
from datetime import timedelta
from pathlib import Path

import structlog

from billing import roster
from billing.accounts.repository import lock_tenants
from billing.caching.repository import list_grants
from billing.catalog import Catalog
from billing.clock import milliseconds
from billing.errors import StoreError
from billing.metering.replay import replay_orphan
from billing.metering.repository import records_finished_since
from billing.metering.spending import all_time_spending, month_of, read_monthly_spending
from billing.metering.spool import Spool, owners_in
from billing.outage import Outage
from billing.store.database import Database
from billing.store.transaction import PageRequest, Transaction
from gateway.admission import counters
from gateway.admission import operations as op
from gateway.admission.link import Link
from gateway.admission.window import Window

_BEAT_SECONDS = 0.25
_GRANTS_IN_A_BATCH = 100

_log = structlog.get_logger()


class Membership:
    def __init__(self, link: Link, database: Database, catalog: Catalog, spool_folder: Path) -> None:
        self._link = link
        self._database = database
        self._catalog = catalog
        self._spool_folder = spool_folder
        self._orphans: dict[str, Spool] = {}
        self._replayed: set[str] = set()
        self._outage = Outage("rebuilding limits")

    async def keep_beating(self) -> None:
        """Apart from `keep_tending`, so that a slow database does not make this worker seem dead."""
        while True:
            for worker_id in () if self._link.latest.lost else self._orphans:
                self._link.send(op.Vouch(worker_id))
            await self._link.flush()
            await asyncio.sleep(_BEAT_SECONDS)

    async def keep_tending(self) -> None:
        while True:
            await self.tend()
            await asyncio.sleep(_BEAT_SECONDS / 5 if self._link.latest.lost else _BEAT_SECONDS)

    async def tend(self) -> None:
        try:
            await self._replay_orphans()
            if self._link.latest.lost and await self._link.is_reachable():
                await self._join()
            if not self._link.latest.lost and (gone := await self._gone_workers()):
                await self._retire(gone)
            if self._link.is_open and self._link.latest.lacks_leases:
                await self._restore_leases()
            self._outage.end()
        except (StoreError, OSError) as error:
            self._outage.begin(error)

    async def leave(self) -> bool:
        """Only with no request running and nothing in the spool."""
        if self._link.store.is_shared:
            async with self._database.write() as tx:
                await roster.strike_off(tx, [self._link.worker_id])
        self._link.send(op.Retire(self._link.worker_id))
        return await self._link.flush()

    def close(self) -> None:
        for spool in self._orphans.values():
            spool.close(delete=False)

    async def _replay_orphans(self) -> None:
        self._orphans |= {spool.worker_id: spool for spool in Spool.adopt_orphans(self._spool_folder)}
        for worker_id in self._orphans.keys() - self._replayed:
            await replay_orphan(self._database, self._orphans[worker_id])
            self._replayed.add(worker_id)

    async def _join(self) -> None:
        await self._catalog.refresh()
        others: list[str] = []
        async with self._database.read() as tx:
            history = await self._history(tx)
        async with self._database.write() as tx:
            spent = await _spent(tx)
            if self._link.store.is_shared:
                await roster.enrol(tx, self._link.worker_id)
                others = await roster.enrolled(tx)
        await self._link.join(others, history, spent)

    async def _history(self, tx: Transaction) -> list[op.Count]:
        limited = {caller.key.id: caller for caller in self._catalog.callers() if counters.has_rates(caller)}
        since = tx.now - timedelta(milliseconds=op.WINDOW_MS)
        records = await records_finished_since(tx, since, list({one.tenant.id for one in limited.values()}))
        windows: dict[str, Window] = defaultdict(Window)
        for record in reversed(records):  # oldest first, as a window grows
            if record.key_id in limited and record.id not in self._link.holds:
                for count in counters.counts_of(record, limited[record.key_id]):
                    windows[count.name].add(count.count, count.at_ms, milliseconds(tx.now))
        return [count for name, window in windows.items() for count in window.counts(name)]

    async def _restore_leases(self) -> None:
        """Only once every worker has joined, with the leases that it has not posted yet."""
        for tenant_id, epoch in self._catalog.cache_epochs.items():
            self._link.send(op.Purge(tenant_id, epoch))
        page = PageRequest(_GRANTS_IN_A_BATCH)
        while True:
            async with self._database.read() as tx:
                grants = await list_grants(tx, page)
            for grant in grants.data:
                self._link.send(grant)
            if not await self._link.flush() or grants.next_cursor is None:
                break
            page = PageRequest(_GRANTS_IN_A_BATCH, grants.next_cursor)
        await self._link.ask(op.Restored(), ())  # never sent if the link was lost on the way

    async def _gone_workers(self) -> set[str]:
        overdue, awaited = set(self._link.latest.overdue), set(self._link.latest.awaited)
        gone = set(self._orphans)
        if overdue:
            # One whose spool is still locked is alive, and keeps its holds unless it keeps everyone waiting.
            gone |= overdue - (owners_in(self._spool_folder) - awaited)
        if awaited:
            async with self._database.read() as tx:
                gone |= awaited.difference(await roster.enrolled(tx))  # they left while we were joining
        return gone

    async def _retire(self, worker_ids: Collection[str]) -> None:
        """A dead worker may have committed what it still holds, so the totals are read before holds go."""
        async with self._database.write() as tx:
            spent = await _spent(tx)
            await roster.strike_off(tx, worker_ids)
        self._link.send(spent)
        for worker_id in worker_ids:
            self._link.send(op.Retire(worker_id))
        if await self._link.flush():
            _log.warning("released the holds of dead workers", workers=sorted(worker_ids))
            for worker_id in self._replayed.intersection(worker_ids):
                self._orphans.pop(worker_id).close(delete=True)
                self._replayed.remove(worker_id)


async def _spent(tx: Transaction) -> op.Raise:
    standings = await lock_tenants(tx, None)  # which waits for any commit that is under way
    monthly = await read_monthly_spending(tx, month=month_of(tx.now))
    return counters.raise_to(all_time_spending(standings.values()) | monthly)
