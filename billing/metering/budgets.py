"""The budgets that limits set, the total that each is checked against, and how much of each is used."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Literal, NamedTuple

from msgspec import Struct

from saltgate.billing.accounts.limits import Limits, ModelLimits
from saltgate.billing.accounts.schemas import ApiKey, Caller, Tenant
from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.months import Day
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.metering.budget_totals import FOR_EVER, spent_under
from saltgate.billing.metering.end_user_budgets.totals import read_total
from saltgate.billing.metering.spending import (
    ALL_MODELS,
    AnyTotal,
    BudgetTotal,
    EndUserTotal,
    Spending,
    Total,
    read_monthly_spending,
    spent_in,
)

Period = Literal["daily", "monthly", "total"]


class Budget(NamedTuple):
    """The most that a tenant, a key or an end user may spend in the `period` that `day` is in.

    `prior_spend` of it was spent at another gateway, and so is in no total.
    """

    tenant_id: str
    key_id: str | None
    model: str | None
    period: Period
    day: Day
    amount: Amount
    prior_spend: Amount
    end_user: str | None = None

    @property
    def owner_id(self) -> str:
        return self.key_id or self.tenant_id

    @property
    def cap(self) -> Amount:
        """The most that its total may come to."""
        return max(self.amount - self.prior_spend, Amount())

    @property
    def resets_at(self) -> datetime | None:
        return None if self.period == "total" else self._span[1]

    @property
    def total(self) -> AnyTotal:
        if self.end_user is not None:
            return EndUserTotal(self.tenant_id, self.day.month.name, self.end_user)
        if self.period == "monthly" and self.model is None:
            return Total(self.day.month.name, self.owner_id)
        return BudgetTotal(self.tenant_id, self.owner_id, self.model or ALL_MODELS, *self._span)

    @property
    def _span(self) -> tuple[datetime, datetime]:
        if self.period == "total":
            return FOR_EVER
        span = self.day if self.period == "daily" else self.day.month
        return span.start, span.end


class BudgetUse(Struct, frozen=True):
    """A budget and what was spent of it. Null `key_id` is the tenant's, and null `model` is all models."""

    period: Period
    key_id: str | None
    model: str | None
    budget: Amount
    spent: Amount
    resets_at: datetime | None


def budgets_on(model: str, caller: Caller, day: Day) -> list[Budget]:
    """The budgets that a request to `model` must fit."""
    owners = (None, caller.tenant.limits), (caller.key.id, caller.key.limits)
    return [
        budget
        for key_id, limits in owners
        for budget in _budgets(caller.tenant.id, key_id, limits, {model: limits.on(model)}, day)
    ]


def budgets_of(tenant: Tenant, key: ApiKey | None, day: Day) -> Iterator[Budget]:
    """All the budgets of a key, or without one of the tenant, whose `limits` must include its plan's."""
    limits = key.limits if key else tenant.limits
    return _budgets(tenant.id, key.id if key else None, limits, limits.models or {}, day)


def budgets_in_use(callers: Iterable[Caller], day: Day) -> list[Budget]:
    """The budgets of the callers' tenants, and of those of their keys that had not ended before `day`."""
    tenants, budgets = {}, list[Budget]()
    for caller in callers:
        tenants[caller.tenant.id] = caller.tenant
        if not any(end and end < day.start for end in (caller.key.revoked_at, caller.key.expires_at)):
            budgets += budgets_of(caller.tenant, caller.key, day)
    return budgets + [budget for tenant in tenants.values() for budget in budgets_of(tenant, None, day)]


def totals_to_open(budgets: Iterable[Budget]) -> set[BudgetTotal]:
    return {total for budget in budgets if isinstance(total := budget.total, BudgetTotal)}


async def budget_uses(tx: Transaction, tenant: Tenant, key: ApiKey | None = None) -> list[BudgetUse]:
    """The use of the tenant's budgets, with its plan's, and then of the key's."""
    tenant, day = tenant.with_limits_in_force(), (await get_calendar(tx)).day_of(tx.now)
    budgets = [*budgets_of(tenant, None, day), *(budgets_of(tenant, key, day) if key else ())]
    return [
        BudgetUse(one.period, one.key_id, one.model, one.amount, spent, one.resets_at)
        for one, spent in zip(budgets, await spent_of_one_caller(tx, budgets), strict=True)
    ]


async def spent_of_one_caller(tx: Transaction, budgets: Sequence[Budget]) -> list[Amount]:
    """What was spent of each of the budgets of one tenant, key and end user."""
    spent = await spent_under(tx, totals_to_open(budgets), {budget.owner_id for budget in budgets})

    async def spent_of(total: AnyTotal) -> Amount:
        if isinstance(total, EndUserTotal):
            return await read_total(tx, total) or Amount()
        return await spent_in(tx, *total) if isinstance(total, Total) else spent[total]

    return [one.prior_spend + await spent_of(one.total) for one in budgets]


async def spent_of_all(tx: Transaction, budgets: Sequence[Budget], day: Day) -> list[Amount]:
    """What was spent of each of any number of budgets of `day`."""
    spent: Spending = dict((await read_monthly_spending(tx, month=day.month.name)).items())
    spent.update((await spent_under(tx, totals_to_open(budgets))).items())
    return [budget.prior_spend + spent.get(budget.total, Amount()) for budget in budgets]


def _budgets(
    tenant_id: str, key_id: str | None, limits: Limits, models: dict[str, ModelLimits], day: Day
) -> Iterator[Budget]:
    amounts: list[tuple[str | None, Period, Amount | None]] = []
    for model, own in ((None, limits), *models.items()):
        amounts += (model, "daily", own.daily_budget), (model, "monthly", own.monthly_budget)
    amounts.append((None, "total", limits.total_budget))
    for model, period, amount in amounts:
        if amount is not None:
            prior_spend = Amount() if model else _prior_spend(limits, period, day)
            yield Budget(tenant_id, key_id, model, period, day, amount, prior_spend)


def _prior_spend(limits: Limits, period: Period, day: Day) -> Amount:
    current = (one for one in limits.prior_spend or () if day.start < one.until)
    return Amount.sum(one.amount for one in current if one.budget == f"{period}_budget")
