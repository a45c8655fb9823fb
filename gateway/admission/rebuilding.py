"""Gives a shard what the database knows of its tenants: totals, the last minute's rates, and leases."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import timedelta

from saltgate.billing.accounts.repository import lock_tenants
from saltgate.billing.caching.repository import list_grants
from saltgate.billing.core.clock import milliseconds
from saltgate.billing.core.store import registry
from saltgate.billing.core.store.transaction import PageRequest, Transaction
from saltgate.billing.metering.budget_totals import read_totals
from saltgate.billing.metering.repository import records_finished_since
from saltgate.billing.metering.spending import Spending, all_time_spending, read_open_spending
from saltgate.billing.workers.catalog import Catalog
from saltgate.billing.workers.owners import all_tenant_ids, in_parts, owner_ids
from saltgate.gateway.admission import counters
from saltgate.gateway.admission import operations as op
from saltgate.gateway.admission.client import AdmissionClient
from saltgate.gateway.admission.shards import Shards
from saltgate.gateway.admission.window import SlidingWindow

_GRANTS_IN_A_BATCH = 100

_Parts = Sequence[Sequence[str] | None]
"""A shard's tenants, as many at a time as a query takes. `None` stands for all tenants."""


class Rebuilder:
    """Each shard has a transaction of its own, which locks only its tenants."""

    def __init__(self, shards: Shards, catalog: Catalog) -> None:
        self._shards = shards
        self._catalog = catalog
        self._database = catalog.database

    async def join(self, links: Collection[AdmissionClient]) -> None:
        await self._catalog.refresh()
        for link, parts in await self._tenants_of(links):
            async with self._database.read() as tx:
                history = await self._history(tx, link)
            async with self._database.write() as tx:
                spent = await _spent(tx, parts)
                others = await registry.registered_ids(tx)
            await link.join(others, history, spent)
            if link.has_joined.is_set():
                self._shards.has_joined.set()

    async def raise_totals(self, links: Collection[AdmissionClient]) -> None:
        for link, parts in await self._tenants_of(links):
            async with self._database.write() as tx:
                spent = await _spent(tx, parts)
            link.send(spent)

    async def restore_leases(self, links: Collection[AdmissionClient]) -> None:
        """Grant the database's leases again. Every worker must have joined, with those it has not posted."""
        for link, parts in await self._tenants_of(links):
            for tenant_id, epoch in self._catalog.cache_epochs.items():
                if self._shards.of(tenant_id) is link:
                    link.send(op.PurgeLeases(tenant_id, epoch))
            for tenant_ids in parts:
                await self._grant_all(link, tenant_ids)
            await link.ask(op.Restored(), ())  # never sent if the link was lost on the way

    async def _grant_all(self, link: AdmissionClient, tenant_ids: Sequence[str] | None) -> None:
        page = PageRequest(_GRANTS_IN_A_BATCH)
        while True:
            async with self._database.read() as tx:
                grants = await list_grants(tx, page, tenant_ids)
            for grant in grants.data:
                link.send(grant)
            if not await link.flush() or grants.next_cursor is None:
                return
            page = PageRequest(_GRANTS_IN_A_BATCH, grants.next_cursor)

    async def _tenants_of(self, links: Collection[AdmissionClient]) -> list[tuple[AdmissionClient, _Parts]]:
        if len(self._shards.links) == 1:
            return [(link, [None]) for link in links]
        async with self._database.read() as tx:
            divided = self._shards.divide(await all_tenant_ids(tx), str)
        return [(link, in_parts(divided.get(link, []))) for link in links]

    async def _history(self, tx: Transaction, link: AdmissionClient) -> list[op.AddToRate]:
        own = (caller for caller in self._catalog.callers() if self._shards.of(caller.tenant.id) is link)
        limited = {caller.key.id: caller for caller in own if counters.has_rates(caller)}
        since = tx.now - timedelta(milliseconds=op.WINDOW_MS)
        records = await records_finished_since(tx, since, list({one.tenant.id for one in limited.values()}))
        windows: dict[str, SlidingWindow] = defaultdict(SlidingWindow)
        for record in reversed(records):  # oldest first, as a window grows
            if record.key_id in limited and record.id not in link.holds:
                for count in counters.counts_of(record, limited[record.key_id]):
                    windows[count.name].add(count.count, count.at_ms, milliseconds(tx.now))
        return [count for name, window in windows.items() for count in window.counts(name)]


async def _spent(tx: Transaction, parts: _Parts) -> op.RaiseTotals:
    spent: Spending = {}
    for tenant_ids in parts:
        standings = await lock_tenants(tx, tenant_ids)  # which waits for any commit that is under way
        spent |= all_time_spending(standings.values())
        for owners in [None] if tenant_ids is None else in_parts(await owner_ids(tx, tenant_ids)):
            spent |= await read_open_spending(tx, owners)
            spent.update((await read_totals(tx, owners)).items())
    return counters.raise_to(spent)
