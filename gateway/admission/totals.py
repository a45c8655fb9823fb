"""Has the database keep the totals that budgets need, and gives them to the admission store."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from datetime import timedelta

from saltgate.billing.core.errors import StoreError
from saltgate.billing.metering import budget_totals
from saltgate.billing.metering.budgets import budgets_in_use, totals_to_open
from saltgate.billing.metering.spending import BudgetTotal, Spending, Total, read_monthly_spending
from saltgate.billing.metering.throttling import throttled_write
from saltgate.billing.workers.catalog import Catalog
from saltgate.gateway.admission import refusals
from saltgate.gateway.admission.client import AdmissionClient
from saltgate.gateway.admission.counters import forget, raise_to
from saltgate.gateway.admission.shards import Shards, flush_all
from saltgate.gateway.errors import database_unavailable

_AHEAD = timedelta(hours=1)
_OPEN_SECONDS = 30
_FORGET_SECONDS = 3600
_AT_ONCE = 50


class BudgetTotals:
    """Opens totals ahead of time, so that a request waits for the database only under a new budget."""

    def __init__(self, shards: Shards, catalog: Catalog) -> None:
        self._shards = shards
        self._catalog = catalog
        self._database = catalog.database
        self._opening = {link: asyncio.Lock() for link in shards.links}

    async def require(self, totals: set[BudgetTotal]) -> None:
        """Makes sure that the store has these totals of one tenant, or raises `ApiError`."""
        if not totals or totals <= (link := self._shards.of(next(iter(totals)).tenant_id)).open_totals:
            return
        async with self._opening[link]:
            if not (missing := totals - link.open_totals):
                return
            if self._catalog.is_out_of_touch:
                raise database_unavailable()
            if link.latest.lost:
                raise refusals.limits_unavailable()
            try:
                async with self._database.write() as tx:
                    spent = await budget_totals.open_totals(tx, missing)
            except StoreError:
                raise database_unavailable() from None
            if not await _tell(link, missing, spent):
                raise refusals.limits_unavailable()

    async def keep_opening(self) -> None:
        await self._shards.has_joined.wait()
        while True:
            with suppress(StoreError):  # the catalog reports an outage
                await self.open_ahead()
            await asyncio.sleep(_OPEN_SECONDS)

    async def keep_forgetting(self) -> None:
        await self._shards.has_joined.wait()
        while True:
            with suppress(StoreError):
                await self.forget_ended()
            await asyncio.sleep(_FORGET_SECONDS)

    async def open_ahead(self) -> None:
        """Opens the totals of all budgets for now and for the next hour."""
        now, callers = self._database.clock(), self._catalog.callers()
        days = {self._catalog.calendar.day_of(moment) for moment in (now, now + _AHEAD)}
        needed = totals_to_open(budget for day in days for budget in budgets_in_use(callers, day))
        for link, own in self._shards.divide(needed, self._tenant_of).items():
            missing = sorted(set(own) - link.open_totals)
            for start in range(0, len(missing), _AT_ONCE):
                some = missing[start : start + _AT_ONCE]
                async with throttled_write(self._database) as tx:
                    spent = await budget_totals.open_totals(tx, some)
                if not await _tell(link, some, spent):
                    break

    async def forget_ended(self) -> None:
        """Drops the totals that no request can count in any more."""
        now, calendar = self._database.clock(), self._catalog.calendar
        since = now - budget_totals.KEPT_FOR
        for link in self._shards.links:
            link.open_totals = {total for total in link.open_totals if total.ends_at >= since}
        closed_month = calendar.month_before(calendar.month_before(calendar.month_of(now)))
        async with self._database.read() as tx:
            ended = await budget_totals.read_ended_totals(tx, now)
            monthly = await read_monthly_spending(tx, month=closed_month.name)
        unneeded: list[Total | BudgetTotal] = [*ended, *monthly]
        divided = self._shards.divide(unneeded, self._tenant_of)
        for link, own in divided.items():
            if not link.latest.lost:
                link.send(forget(own))
        # The rows go last, since they are the only list of what the store has.
        if await flush_all(divided) and ended:
            async with self._database.write() as tx:
                await budget_totals.delete_ended_totals(tx, now)

    def _tenant_of(self, total: Total | BudgetTotal) -> str:
        if isinstance(total, BudgetTotal):
            return total.tenant_id
        caller = self._catalog.caller_with(total.owner_id)
        return caller.tenant.id if caller else total.owner_id


async def _tell(link: AdmissionClient, totals: Collection[BudgetTotal], spent: Spending) -> bool:
    if link.latest.lost:
        return False
    link.send(raise_to(spent))
    if is_told := await link.flush():
        link.open_totals.update(totals)
    return is_told
