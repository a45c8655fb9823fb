"""Budgets of end users. There may be millions, so each one's amount and total are loaded when needed."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from datetime import datetime
from typing import NamedTuple
from weakref import WeakValueDictionary

from saltgate.billing.accounts.schemas import Caller
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.clock import from_milliseconds, milliseconds
from saltgate.billing.core.errors import StoreError
from saltgate.billing.metering.budgets import Budget
from saltgate.billing.metering.end_user_budgets.repository import find_own_budgets
from saltgate.billing.metering.end_user_budgets.schemas import BudgetPolicy
from saltgate.billing.metering.end_user_budgets.totals import open_total, read_total
from saltgate.billing.metering.spending import EndUserTotal
from saltgate.billing.workers.catalog import Catalog
from saltgate.gateway.admission import operations as op
from saltgate.gateway.admission import refusals
from saltgate.gateway.admission.counters import Counters, end_user_cap_name
from saltgate.gateway.admission.shards import Shards
from saltgate.gateway.errors import database_unavailable
from saltgate.gateway.fairness import requester

_MOST_LOADS = 4  # for one question. A load is undone only by a rare event, such as a worker's joining


class _Known(NamedTuple):
    """An end user's budget as of a revision of its tenant's policy, and when it was last used."""

    amount: Amount | None
    revision: int
    used_ms: int


class EndUserBudgets:
    """Adds an end user's budget to a request's counters, and gives the store its total when it lacks it."""

    def __init__(self, shards: Shards, catalog: Catalog) -> None:
        self._shards = shards
        self._catalog = catalog
        self._known: OrderedDict[str, _Known] = OrderedDict()  # by pseudonym, the latest used last
        self._loading: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def check_named(self, caller: Caller, end_user: str | None) -> None:
        """Refuses a request that would escape the default budget. The playground is the tenant's own."""
        policy = self._catalog.budget_policies.get(caller.tenant.id)
        if end_user is None and policy and policy.requires_end_user and caller.key.hint:
            raise refusals.end_user_required()

    async def added_to(self, own: Counters, end_user: str | None) -> Counters:
        """The counters with the end user's budget, if it has one."""
        if end_user is None or not (policy := self._catalog.budget_policies.get(own.caller.tenant.id)):
            return own
        amount = await self._amount(policy, end_user) if policy.own_budgets else policy.monthly_budget
        if amount is None:
            return own
        budget = Budget(policy.tenant_id, None, None, "monthly", own.day, amount, Amount(), end_user)
        name = end_user_cap_name(policy, own.day.month.name, end_user)
        return own.with_budget_on_demand(name, policy.generation, budget)

    async def verdict(
        self, own: Counters, hold: op.Hold, ask: Callable[[], Awaitable[op.Verdict]]
    ) -> op.Verdict:
        """The answer to `ask`, a question about a `hold` under `own`, once the store has its totals."""
        for _ in range(_MOST_LOADS):
            if (verdict := await ask()).decision != "unloaded":
                return verdict
            for cap in own.caps:
                if cap.generation is not None:
                    total, watch = own.budgets[cap.name].total, op.WatchTotal(cap.name, cap.generation)
                    assert isinstance(total, EndUserTotal)
                    await self._load_once(watch, total, from_milliseconds(hold.admitted_ms))
        raise refusals.limits_unavailable()

    def _forget_idle(self, now_ms: int) -> None:
        idle_since = now_ms - op.IDLE_MS
        while self._known and (
            len(self._known) > op.MOST_LOADED or next(iter(self._known.values())).used_ms <= idle_since
        ):
            self._known.popitem(last=False)

    async def _amount(self, policy: BudgetPolicy, end_user: str) -> Amount | None:
        known = self._known.get(pseudonym := policy.pseudonym(end_user))
        if known and known.revision == policy.revision:
            amount = known.amount
        else:
            async with self._turn_at_the_database(), self._catalog.database.read() as tx:
                found = await find_own_budgets(tx, policy.tenant_id, [end_user])
            amount = found.get(end_user, policy).monthly_budget
        now_ms = milliseconds(self._catalog.database.clock())
        self._known[pseudonym] = _Known(amount, policy.revision, now_ms)
        self._known.move_to_end(pseudonym)
        self._forget_idle(now_ms)
        return amount

    async def _load_once(self, watch: op.WatchTotal, total: EndUserTotal, admitted_at: datetime) -> None:
        """Loads a total, or waits for the request that is doing so. A watch is good for only one load."""
        lock = self._loading.setdefault(watch.name, asyncio.Lock())
        is_first = not lock.locked()
        async with lock:
            if is_first:
                await self._tell(total.tenant_id, watch)
                spent = await self._opened(total, admitted_at)
                await self._tell(total.tenant_id, op.LoadTotal(watch.name, op.to_digits(spent)))

    async def _opened(self, total: EndUserTotal, admitted_at: datetime) -> Amount:
        """What was spent under a total, which from now on has all of its end user's costs."""
        async with self._turn_at_the_database():
            async with self._catalog.database.read() as tx:
                spent = await read_total(tx, total)
            if spent is None:
                async with self._catalog.database.write() as tx:
                    spent = await open_total(tx, total, admitted_at)
        if spent is None:
            raise refusals.too_many_end_users()
        return spent

    async def _tell(self, tenant_id: str, operation: op.Operation) -> None:
        (link := self._shards.of(tenant_id)).send(operation)
        if not await link.flush():
            raise refusals.limits_unavailable()

    @asynccontextmanager
    async def _turn_at_the_database(self) -> AsyncIterator[None]:
        if self._catalog.is_out_of_touch:
            raise database_unavailable()
        try:
            async with requester.current().turn("lookup"):
                yield
        except StoreError:
            raise database_unavailable() from None
