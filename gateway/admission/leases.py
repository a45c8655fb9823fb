"""A worker's dealings with the store about leases."""

import asyncio
import time
from collections.abc import Callable

from billing.accounts.schemas import Tenant
from billing.caching.prefixes import Prefix
from billing.caching.quotas import Plan
from billing.caching.schemas import Coverage, Grant, Leased
from gateway.admission import operations as op
from gateway.admission import refusals
from gateway.admission.link import Link

_PAUSES = (0.01, 0.02, 0.05, 0.1) + (0.25,) * 40  # while the store is rebuilt
_SHORTEST_WAIT_SECONDS = 0.005
_LONGEST_WAIT_SECONDS = 0.25


class Leases:
    def __init__(self, link: Link) -> None:
        self._link = link

    async def find(self, prefix: Prefix) -> Coverage:
        return (await self._ask(op.Find(prefix)))[1]

    async def leased(self, model: str, tenant: Tenant | None = None) -> Leased:
        owner = (tenant.id, tenant.cache_epoch) if tenant else ("", 0)
        return (await self.find(Prefix(*owner, model, block_size=1, trail=""))).leased

    async def reserve(
        self, hold_id: str, prefix: Prefix, plan_for: Callable[[Coverage], Plan | None]
    ) -> tuple[Plan, Coverage]:
        """Wait until there is a plan, and keep others from what it writes until `release`.

        The store does not plan. It takes the hold only if the plan still fits, and says what it knew then.
        """
        began, coverage = time.monotonic(), await self.find(prefix)
        while True:
            if plan := plan_for(coverage):
                if not plan.stop:
                    return plan, coverage
                pending = op.Pending(prefix.up_to(plan.stop), plan.start, plan.snapshots)
                hold = op.Hold(id=hold_id, admitted_ms=self._link.now_ms(), pending=pending)
                is_held, coverage = await self._ask(op.Find(prefix, hold, plan.most_before))
                if is_held and plan_for(coverage) == plan:
                    return plan, coverage
                self.release(hold_id)
            waited = time.monotonic() - began
            await asyncio.sleep(min(_SHORTEST_WAIT_SECONDS + waited / 10, _LONGEST_WAIT_SECONDS))
            coverage = await self.find(prefix)

    def release(self, hold_id: str) -> None:
        if hold_id in self._link.holds:
            self._link.send_now(op.Release(hold_id))

    def grant(self, request_id: str, grant: Grant) -> None:
        self._link.grant(request_id, grant)

    async def purge(self, epochs: dict[str, int]) -> bool:
        """Whether the store has heard."""
        if self._link.latest.lost:
            return False
        for tenant_id, epoch in epochs.items():
            self._link.send(op.Purge(tenant_id, epoch))
        return await self._link.flush()

    async def _ask(self, find: op.Find) -> tuple[bool, Coverage]:
        verdict = await self._link.ask(find, _PAUSES)
        if verdict.coverage is None:
            raise refusals.limits_unavailable()
        return verdict.decision == "granted", verdict.coverage
