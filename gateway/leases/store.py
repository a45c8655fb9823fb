"""The live leases, which the admission store holds for all workers."""

import asyncio
import time
from collections.abc import Callable

from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.caching.prefixes import Prefix
from saltgate.billing.caching.quotas import WritePlan
from saltgate.billing.caching.schemas import Coverage, Grant, LeasedTokens
from saltgate.billing.core.clock import Clock, milliseconds
from saltgate.billing.workers.catalog import Catalog
from saltgate.gateway.admission import operations as op
from saltgate.gateway.admission import refusals
from saltgate.gateway.admission.shards import Shards, flush_all

_PAUSES = (0.01, 0.02, 0.05, 0.1) + (0.25,) * 40  # while the store is rebuilt
_SHORTEST_WAIT_SECONDS = 0.005
_LONGEST_WAIT_SECONDS = 0.25


class LeaseStore:
    def __init__(self, shards: Shards, catalog: Catalog, clock: Clock) -> None:
        self._shards = shards
        self.now = clock
        self._catalog = catalog

    def was_purged(self, prefix: Prefix) -> bool:
        return self._catalog.cache_epochs.get(prefix.tenant_id, 0) > prefix.epoch

    async def find(self, prefix: Prefix) -> Coverage:
        return (await self._ask(op.Find(prefix)))[1]

    async def find_if_open(self, prefix: Prefix) -> Coverage | None:
        """It neither waits for a store that is being rebuilt, nor fails."""
        return (await self._shards.of(prefix.tenant_id).ask(op.Find(prefix), ())).coverage

    async def leased(self, model: str, tenant: Tenant) -> LeasedTokens:
        prefix = Prefix(tenant.id, tenant.cache_epoch, model, block_size=1, block_hashes="")
        return (await self.find(prefix)).leased

    async def reserve(
        self,
        hold_id: str,
        prefix: Prefix,
        plan_for: Callable[[Coverage], WritePlan | None],
        found: Coverage | None,
    ) -> tuple[WritePlan, Coverage]:
        """Wait until there is a plan, and keep others from what it writes until `release`.

        The store does not plan. It takes the hold only if the plan still fits, and says what it knew then.
        So the first plan may be made from what was `found` a moment ago.
        """
        began, coverage = time.monotonic(), found or await self.find(prefix)
        while True:
            if plan := plan_for(coverage):
                if not plan.stop:
                    return plan, coverage
                pending = op.Pending(prefix.up_to(plan.stop), plan.start, plan.snapshots)
                hold = op.Hold(id=hold_id, admitted_ms=milliseconds(self.now()), pending=pending)
                is_held, coverage = await self._ask(op.Find(prefix, hold, plan.most_before))
                if is_held and plan_for(coverage) == plan:
                    return plan, coverage
                self.release(hold_id, prefix)
            waited = time.monotonic() - began
            await asyncio.sleep(min(_SHORTEST_WAIT_SECONDS + waited / 10, _LONGEST_WAIT_SECONDS))
            coverage = await self.find(prefix)

    def release(self, hold_id: str, prefix: Prefix) -> None:
        if hold_id in (link := self._shards.of(prefix.tenant_id)).holds:
            link.send_now(op.Release(hold_id))

    def grant(self, request_id: str, grant: Grant) -> None:
        self._shards.of(grant.prefix.tenant_id).grant(request_id, grant)

    async def purge(self, epochs: dict[str, int]) -> bool:
        """Ends each tenant's leases from before its epoch. Returns whether the store has heard."""
        divided = self._shards.divide(epochs, str)
        for link, tenant_ids in divided.items():
            for tenant_id in () if link.latest.lost else tenant_ids:
                link.send(op.PurgeLeases(tenant_id, epochs[tenant_id]))
        return await flush_all(divided)

    async def _ask(self, find: op.Find) -> tuple[bool, Coverage]:
        verdict = await self._shards.of(find.prefix.tenant_id).ask(find, _PAUSES)
        if verdict.coverage is None:
            raise refusals.limits_unavailable()
        return verdict.decision == "granted", verdict.coverage
