"""Keeps the admission store true to the database, through its own failures and the deaths of workers."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import structlog

from saltgate.billing.core.errors import StoreError
from saltgate.billing.core.outage import Outage
from saltgate.billing.core.store import registry
from saltgate.billing.metering.replay import replay_orphan
from saltgate.billing.metering.spool import Spool, owners_in
from saltgate.billing.workers.catalog import Catalog
from saltgate.billing.workers.registration import RENEW_SECONDS, WorkerRegistration, shards_in_use
from saltgate.gateway.admission import operations as op
from saltgate.gateway.admission.client import AdmissionClient
from saltgate.gateway.admission.rebuilding import Rebuilder
from saltgate.gateway.admission.shards import Shards, flush_all
from saltgate.gateway.admission.totals import BudgetTotals

_BEAT_SECONDS = 0.25
_SHARDED_BEAT_SECONDS = 1  # each is a script on every shard
_ISOLATED_SECONDS = 10  # less than SILENCE_MS, after which the others go on without this worker

_log = structlog.get_logger()


class Membership:
    """Joins this worker to each shard, keeps it known there, and releases the holds of dead workers."""

    def __init__(self, shards: Shards, catalog: Catalog, spool_folder: Path, grace_seconds: float) -> None:
        self._shards = shards
        self._database = catalog.database
        self._spool_folder = spool_folder
        identify = (lambda: [store.identity for store in shards.in_redis]) if shards.in_redis else None
        # Limits in memory are checked for the whole grace period, though the database hears nothing.
        serves_unheard = timedelta(seconds=0 if identify else grace_seconds)
        self._registration = WorkerRegistration(
            self._database, shards.worker_id, spool_folder, identify, serves_unheard
        )
        self._totals = BudgetTotals(shards, catalog)
        self._rebuilder = Rebuilder(shards, catalog)
        self._probes: dict[AdmissionClient, asyncio.Task[bool]] = {}
        self._orphans: dict[str, Spool] = {}
        self._replayed: set[str] = set()
        self._outage = Outage("rebuilding limits")
        self._split = Outage("sharing one Redis primary")

    async def keep_beating(self) -> None:
        """Send heartbeats. It is apart from `keep_tending`, or a slow database would make us seem dead."""
        while True:
            if self._registration.has_lapsed or self._is_isolated:
                await self._withdraw()
            for link in self._joined:
                for worker_id in self._orphans:
                    link.send(op.KeepAlive(worker_id))
                link.beat()
            await asyncio.sleep(_BEAT_SECONDS if len(self._shards.links) == 1 else _SHARDED_BEAT_SECONDS)

    async def keep_tending(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_renewing())  # apart, because a replay may outlast an enrolment
            tasks.create_task(self._totals.keep_opening())
            tasks.create_task(self._totals.keep_forgetting())
            if self._shards.in_redis:
                tasks.create_task(self._shards.in_redis[0].primaries.follow())
            while True:
                await self.tend()
                is_urgent = len(self._joined) < len(self._shards.links) and not self._registration.is_waiting
                await asyncio.sleep(_BEAT_SECONDS / 5 if is_urgent else _BEAT_SECONDS)

    async def tend(self) -> None:
        """Do what is due: replay dead workers' spools, join, retire those who are gone, restore leases."""
        try:
            await self._replay_orphans()
            if lost := await self._lost_but_reachable():
                # It registers first, so that the totals have all that a server before this one spent.
                old = await self._shards.workers_of_first_release()
                if await self._registration.register(self._replayed, old):
                    await self._rebuilder.join(lost)
            await self._retire_the_gone()
            if lacking := [link for link in self._shards.links if link.is_open and link.latest.lacks_leases]:
                await self._rebuilder.restore_leases(lacking)
            self._outage.end()
        except (StoreError, OSError) as error:
            self._outage.begin(error)

    async def leave(self) -> bool:
        """Deregister, and say whether the store knows. No request may be running or in the spool."""
        async with self._database.write() as tx:
            await registry.deregister(tx, [self._shards.worker_id])
        links = [link for link in self._shards.links if link.has_joined.is_set()]
        for link in links:
            link.send(op.Retire(link.worker_id))
        return await flush_all(links)

    def close(self) -> None:
        for probe in self._probes.values():
            probe.cancel()
        for spool in self._orphans.values():
            spool.close(delete=False)

    @property
    def _joined(self) -> list[AdmissionClient]:
        return [link for link in self._shards.links if not link.latest.lost]

    @property
    def _is_isolated(self) -> bool:
        """Whether neither the sentinels nor the database would tell of a failover."""
        unconfirmed = max((one.primaries.unconfirmed_seconds for one in self._shards.in_redis), default=0)
        return min(unconfirmed, self._registration.unrenewed_seconds) > _ISOLATED_SECONDS

    async def _keep_renewing(self) -> None:
        while True:
            await asyncio.sleep(RENEW_SECONDS)
            with suppress(StoreError):  # the catalog reports an outage
                if self._joined and not await self._registration.renew():
                    await self._withdraw()

    async def _withdraw(self) -> None:
        """Admit nothing more until this worker has enrolled and joined again."""
        for link in (links := self._joined):
            link.send(op.Retire(link.worker_id))
        await flush_all(links)

    async def _replay_orphans(self) -> None:
        self._orphans |= {spool.worker_id: spool for spool in Spool.adopt_orphans(self._spool_folder)}
        for worker_id in self._orphans.keys() - self._replayed:
            await replay_orphan(self._database, self._orphans[worker_id])
            self._replayed.add(worker_id)

    async def _lost_but_reachable(self) -> list[AdmissionClient]:
        """A shard that is slow to answer is left for a later time, so that it keeps no other closed."""
        for link in self._shards.links:
            if link.latest.lost and link not in self._probes:
                self._probes[link] = asyncio.create_task(link.is_reachable())
        if self._probes:
            await asyncio.wait(self._probes.values(), timeout=_BEAT_SECONDS)
        answered = [link for link, probe in self._probes.items() if probe.done()]
        return [link for link in answered if self._probes.pop(link).result()]

    async def _retire_the_gone(self) -> None:
        if not (self._orphans or any(link.latest.overdue or link.latest.awaited for link in self._joined)):
            self._split.end()
            return
        async with self._database.read() as tx:
            in_use = await shards_in_use(tx)
        gone = {link: ids for link in self._joined if (ids := self._gone_from(link, in_use))}
        if not gone:
            return
        everyone = set().union(*gone.values())
        await self._rebuilder.raise_totals(gone)  # first, since the usage of their holds may be committed
        async with self._database.write() as tx:
            await registry.deregister(tx, [one for one in everyone if not self._serves_on(one, gone, in_use)])
        for link, worker_ids in gone.items():
            for worker_id in worker_ids:
                link.send(op.Retire(worker_id))
        if await flush_all(gone):
            _log.warning("released the holds of dead workers", workers=sorted(everyone))
            for worker_id in self._replayed & everyone:
                self._orphans.pop(worker_id).close(delete=True)
                self._replayed.remove(worker_id)

    def _gone_from(self, link: AdmissionClient, in_use: Mapping[str, list[str]]) -> set[str]:
        overdue, awaited = set(link.latest.overdue), set(link.latest.awaited)
        if overdue and link.store.is_shared:
            # One whose spool is still locked is alive, and keeps its holds unless it keeps everyone waiting.
            overdue -= owners_in(self._spool_folder) - awaited
            overdue -= self._on_another_primary(link, in_use)
        left_while_we_joined = awaited - in_use.keys()
        return self._orphans.keys() | overdue | left_while_we_joined

    def _on_another_primary(self, link: AdmissionClient, in_use: Mapping[str, list[str]]) -> set[str]:
        """The silent workers that use another copy of the shard. Were they retired, both would admit."""
        store = self._shards.in_redis[shard := link.shard or 0]
        theirs = {one: in_use[one][shard : shard + 1] for one in link.latest.overdue if one in in_use}
        if elsewhere := {one for one, copy in theirs.items() if copy not in ([], [""], [store.identity])}:
            self._split.begin(f"{min(elsewhere)} uses another server than this worker does")
            store.doubt_primary()
        return elsewhere

    def _serves_on(
        self, worker_id: str, gone: Mapping[AdmissionClient, set[str]], in_use: Mapping[str, list[str]]
    ) -> bool:
        """Whether a worker is alive, and only cut off from some of the shards."""
        copies = zip(self._shards.links, in_use.get(worker_id, []), strict=False)
        is_alive = worker_id not in self._orphans
        return is_alive and any(copy and worker_id not in gone.get(link, ()) for link, copy in copies)
