"""Running totals of cost, which budgets and credit are checked against.

They only ever rise, so a copy elsewhere is kept right by taking the larger of two values, in any order.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import product
from typing import Any, NamedTuple

from sqlalchemy import Executable, select

from saltgate.billing.accounts.schemas import LockedTenant
from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.clock import round_down
from saltgate.billing.core.months import Calendar, depends_on_the_zone
from saltgate.billing.core.store.columns import AddAmounts
from saltgate.billing.core.store.transaction import Insert, Transaction, matching
from saltgate.billing.metering.schemas import UsageRecord
from saltgate.billing.metering.tables import monthly_spending

ALL_TIME = ALL_MODELS = ""


class Total(NamedTuple):
    """Names what a tenant or a key spent in a month such as "2027-01", or a tenant in `ALL_TIME`."""

    month: str
    owner_id: str


class BudgetTotal(NamedTuple):
    """Names what a tenant or one of its keys spent between two times, on a model or on `ALL_MODELS`."""

    tenant_id: str
    owner_id: str
    model: str
    starts_at: datetime
    ends_at: datetime


class EndUserTotal(NamedTuple):
    """Names what one of a tenant's end users spent in a month."""

    tenant_id: str
    month: str
    end_user: str


class CostKey(NamedTuple):
    """Who spent on which model, in which quarter of an hour. No day or month ends within a quarter."""

    tenant_id: str
    key_id: str
    model: str
    quarter: datetime

    @classmethod
    def of(cls, record: UsageRecord) -> "CostKey":
        return cls(record.tenant_id, record.key_id, record.model, round_down(record.created_at))


AnyTotal = Total | BudgetTotal | EndUserTotal
Spending = dict[AnyTotal, Amount]
MonthlySpending = dict[Total, Amount]
Costs = dict[CostKey, Amount]


def costs_of(records: Iterable[UsageRecord]) -> Costs:
    costs: Costs = defaultdict(Amount)
    for record in records:
        costs[CostKey.of(record)] += record.cost
    return costs


def need_the_calendar(costs: Costs) -> bool:
    """Whether the time zone decides the month of any cost. If not, a commit is spared reading it."""
    return any(depends_on_the_zone(key.quarter) for key in costs)


def by_tenant(costs: Costs) -> dict[str, Amount]:
    """The cost of each tenant that has any."""
    totals: dict[str, Amount] = defaultdict(Amount)
    for key, cost in costs.items():
        if cost:
            totals[key.tenant_id] += cost
    return totals


def by_month(costs: Costs, calendar: Calendar) -> MonthlySpending:
    """What the costs add to each monthly total of their tenants and keys."""
    totals: MonthlySpending = defaultdict(Amount)
    for (tenant_id, key_id, _, quarter), cost in costs.items():
        month = calendar.month_of(quarter).name
        totals[Total(month, tenant_id)] += cost
        totals[Total(month, key_id)] += cost
    return totals


def by_budget_total(costs: Costs, totals: Iterable[BudgetTotal]) -> dict[BudgetTotal, Amount]:
    """What the costs add to each of `totals` that any of them counts in."""
    in_scope = defaultdict(list)
    for total in totals:
        in_scope[total.owner_id, total.model].append(total)
    added: dict[BudgetTotal, Amount] = defaultdict(Amount)
    for (tenant_id, key_id, model, quarter), cost in costs.items():
        for scope in scopes_of(tenant_id, key_id, model):
            for total in in_scope.get(scope, ()):
                if total.starts_at <= quarter < total.ends_at:
                    added[total] += cost
    return added


def scopes_of(tenant_id: str, key_id: str, model: str) -> Iterator[tuple[str, str]]:
    """Each owner and model of a `BudgetTotal` that a key's use of a model counts in."""
    return product((tenant_id, key_id), (ALL_MODELS, model))


def all_time_spending(tenants: Iterable[LockedTenant]) -> Spending:
    return {Total(ALL_TIME, tenant.id): tenant.spent for tenant in tenants}


async def add_monthly_spending(tx: Transaction, costs: MonthlySpending) -> Spending:
    """Add the costs to their totals, and return those."""
    rows = [total._asdict() | {"spent": cost} for total, cost in costs.items()]
    return _by_total(await tx.connection.execute(tx.upsert(monthly_spending, _add_up), rows))


def _add_up(insert: Insert) -> Executable:
    spent = AddAmounts(monthly_spending.c.spent, insert.excluded.spent)
    statement = insert.on_conflict_do_update(index_elements=Total._fields, set_={"spent": spent})
    return statement.returning(monthly_spending)


async def read_monthly_spending(
    tx: Transaction, *, month: str | None = None, owner_id: str | None = None
) -> MonthlySpending:
    query = select(monthly_spending).where(*matching(monthly_spending, month=month, owner_id=owner_id))
    return {Total(row.month, row.owner_id): row.spent for row in await tx.connection.execute(query)}


async def read_open_spending(tx: Transaction, owner_ids: Iterable[str] | None = None) -> Spending:
    """The monthly totals that a new or a running request can count in, of these tenants and keys or all."""
    calendar = await get_calendar(tx)
    since = calendar.month_before(calendar.month_of(tx.now)).name
    query = select(monthly_spending).where(monthly_spending.c.month >= since)
    if owner_ids is not None:
        query = query.where(monthly_spending.c.owner_id.in_(owner_ids))
    return _by_total(await tx.connection.execute(query))


async def spent_in(tx: Transaction, month: str, owner_id: str) -> Amount:
    return Amount.sum((await read_monthly_spending(tx, month=month, owner_id=owner_id)).values())


def _by_total(rows: Iterable[Any]) -> Spending:
    return {Total(row.month, row.owner_id): row.spent for row in rows}
