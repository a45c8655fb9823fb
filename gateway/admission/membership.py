"""Keeps the admission store true to the database, through its own failures and the deaths of workers."""

import asyncio
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import structlog

from saltgate.billing.accounts.repository import lock_tenants
from saltgate.billing.caching.repository import list_grants
from saltgate.billing.core.clock import milliseconds
from saltgate.billing.core.errors import StoreError
from saltgate.billing.core.outage import Outage
from saltgate.billing.core.store import registry
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import PageRequest, Transaction
from saltgate.billing.metering.budget_totals import read_totals
from saltgate.billing.metering.replay import replay_orphan
from saltgate.billing.metering.repository import records_finished_since
from saltgate.billing.metering.spending import all_time_spending, read_open_spending
from saltgate.billing.metering.spool import Spool, owners_in
from saltgate.billing.workers.catalog import Catalog
from saltgate.billing.workers.registration import RENEW_SECONDS, WorkerRegistration
from saltgate.gateway.admission import counters
from saltgate.gateway.admission import operations as op
from saltgate.gateway.admission.client import AdmissionClient
from saltgate.gateway.admission.redis import RedisStore
from saltgate.gateway.admission.totals import BudgetTotals
from saltgate.gateway.admission.window import SlidingWindow

_BEAT_SECONDS = 0.25
_GRANTS_IN_A_BATCH = 100

_log = structlog.get_logger()


class Membership:
    """Joins this worker to the store, keeps it known there, and releases the holds of dead workers."""

    def __init__(
        self,
        link: AdmissionClient,
        database: Database,
        catalog: Catalog,
        spool_folder: Path,
        grace_seconds: float,
    ) -> None:
        self._link = link
        self._database = database
        self._catalog = catalog
        self._spool_folder = spool_folder
        identify = link.store.identity if isinstance(link.store, RedisStore) else None
        # Limits in memory are checked for the whole grace period, though the database hears nothing.
        serves_unheard = timedelta(seconds=0 if identify else grace_seconds)
        self._registration = WorkerRegistration(
            database, link.worker_id, spool_folder, identify, serves_unheard
        )
        self._totals = BudgetTotals(link, catalog)
        self._orphans: dict[str, Spool] = {}
        self._replayed: set[str] = set()
        self._outage = Outage("rebuilding limits")

    async def keep_beating(self) -> None:
        """Send heartbeats. It is apart from `keep_tending`, or a slow database would make us seem dead."""
        while True:
            if self._registration.has_lapsed:
                await self._withdraw()
            for worker_id in () if self._link.latest.lost else self._orphans:
                self._link.send(op.KeepAlive(worker_id))
            await self._link.flush()
            await asyncio.sleep(_BEAT_SECONDS)

    async def keep_tending(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_renewing())  # apart, because a replay may outlast an enrolment
            tasks.create_task(self._totals.keep_opening())
            tasks.create_task(self._totals.keep_forgetting())
            while True:
                await self.tend()
                is_urgent = self._link.latest.lost and not self._registration.is_waiting
                await asyncio.sleep(_BEAT_SECONDS / 5 if is_urgent else _BEAT_SECONDS)

    async def tend(self) -> None:
        """Do what is due: replay dead workers' spools, join, retire those who are gone, restore leases."""
        try:
            await self._replay_orphans()
            if self._link.latest.lost and await self._link.is_reachable():
                await self._join()
            if not self._link.latest.lost and (gone := await self._gone_workers()):
                await self._retire(gone)
            if self._link.is_open and self._link.latest.lacks_leases:
                await self._restore_leases()
            self._outage.end()
        except (StoreError, op.AdmissionStoreError, OSError) as error:
            self._outage.begin(error)

    async def leave(self) -> bool:
        """Deregister, and say whether the store knows. No request may be running or in the spool."""
        async with self._database.write() as tx:
            await registry.deregister(tx, [self._link.worker_id])
        self._link.send(op.Retire(self._link.worker_id))
        return await self._link.flush() or not self._link.has_joined.is_set()

    def close(self) -> None:
        for spool in self._orphans.values():
            spool.close(delete=False)

    async def _keep_renewing(self) -> None:
        while True:
            await asyncio.sleep(RENEW_SECONDS)
            with suppress(StoreError, op.AdmissionStoreError):  # the catalog and the link report outages
                if not self._link.latest.lost and not await self._registration.renew():
                    await self._withdraw()

    async def _withdraw(self) -> None:
        """Admit nothing more until this worker has enrolled and joined again."""
        if not self._link.latest.lost:
            self._link.send_now(op.Retire(self._link.worker_id))
            await self._link.flush()

    async def _replay_orphans(self) -> None:
        self._orphans |= {spool.worker_id: spool for spool in Spool.adopt_orphans(self._spool_folder)}
        for worker_id in self._orphans.keys() - self._replayed:
            await replay_orphan(self._database, self._orphans[worker_id])
            self._replayed.add(worker_id)

    async def _join(self) -> None:
        # First, so that the totals have all that a server before this one spent.
        if not await self._registration.register(dead=self._replayed):
            return
        await self._catalog.refresh()
        async with self._database.read() as tx:
            history = await self._history(tx)
        async with self._database.write() as tx:
            spent = await _spent(tx)
            others = await registry.registered_ids(tx)
        await self._link.join(others, history, spent)

    async def _history(self, tx: Transaction) -> list[op.AddToRate]:
        limited = {caller.key.id: caller for caller in self._catalog.callers() if counters.has_rates(caller)}
        since = tx.now - timedelta(milliseconds=op.WINDOW_MS)
        records = await records_finished_since(tx, since, list({one.tenant.id for one in limited.values()}))
        windows: dict[str, SlidingWindow] = defaultdict(SlidingWindow)
        for record in reversed(records):  # oldest first, as a window grows
            if record.key_id in limited and record.id not in self._link.holds:
                for count in counters.counts_of(record, limited[record.key_id]):
                    windows[count.name].add(count.count, count.at_ms, milliseconds(tx.now))
        return [count for name, window in windows.items() for count in window.counts(name)]

    async def _restore_leases(self) -> None:
        """Grant the database's leases again. Every worker must have joined, with those it has not posted."""
        for tenant_id, epoch in self._catalog.cache_epochs.items():
            self._link.send(op.PurgeLeases(tenant_id, epoch))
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
                gone |= awaited.difference(
                    await registry.registered_ids(tx)
                )  # they left while we were joining
        return gone

    async def _retire(self, worker_ids: Collection[str]) -> None:
        """Release dead workers' holds. The totals are read first, since that usage may be committed."""
        async with self._database.write() as tx:
            spent = await _spent(tx)
            await registry.deregister(tx, worker_ids)
        self._link.send(spent)
        for worker_id in worker_ids:
            self._link.send(op.Retire(worker_id))
        if await self._link.flush():
            _log.warning("released the holds of dead workers", workers=sorted(worker_ids))
            for worker_id in self._replayed.intersection(worker_ids):
                self._orphans.pop(worker_id).close(delete=True)
                self._replayed.remove(worker_id)


async def _spent(tx: Transaction) -> op.RaiseTotals:
    standings = await lock_tenants(tx, None)  # which waits for any commit that is under way
    spent = all_time_spending(standings.values()) | await read_open_spending(tx)
    spent.update((await read_totals(tx)).items())
    return counters.raise_to(spent)
