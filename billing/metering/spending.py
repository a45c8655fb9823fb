"""Running totals of cost, which budgets and credit are checked against.

They only ever rise, so a copy elsewhere is kept right by taking the larger of two values, in any order.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from sqlalchemy import Executable, select

from billing.accounts.schemas import Standing
from billing.amounts import Amount
from billing.metering.schemas import UsageRecord
from billing.metering.tables import monthly_spending
from billing.store.columns import AddAmounts
from billing.store.transaction import Insert, Transaction, matching

ALL_TIME = ""


class Total(NamedTuple):
    """Names what a tenant or a key spent in a month such as "2027-01", or a tenant in `ALL_TIME`."""

    month: str
    owner_id: str


Spending = dict[Total, Amount]


def month_of(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat()[:7]


def next_month(moment: datetime) -> datetime:
    return (datetime.fromisoformat(f"{month_of(moment)}-01T00:00Z") + timedelta(days=31)).replace(day=1)


def monthly_totals_of(record: UsageRecord) -> tuple[Total, Total]:
    month = month_of(record.created_at)
    return Total(month, record.tenant_id), Total(month, record.key_id)


def costs_of(records: Iterable[UsageRecord]) -> tuple[dict[str, Amount], Spending]:
    """By tenant, for those that have any, and for each monthly total that the records count in."""
    by_tenant: dict[str, Amount] = defaultdict(Amount)
    by_month: Spending = defaultdict(Amount)
    for record in records:
        for total in monthly_totals_of(record):
            by_month[total] += record.cost
        if record.cost:
            by_tenant[record.tenant_id] += record.cost
    return by_tenant, by_month


def all_time_spending(standings: Iterable[Standing]) -> Spending:
    return {Total(ALL_TIME, standing.id): standing.spent for standing in standings}


async def add_monthly_spending(tx: Transaction, costs: Mapping[Total, Amount]) -> Spending:
    """Returns the new totals."""
    rows = [total._asdict() | {"spent": cost} for total, cost in costs.items()]
    return _by_total(await tx.connection.execute(tx.upsert(monthly_spending, _add_up), rows))


def _add_up(insert: Insert) -> Executable:
    spent = AddAmounts(monthly_spending.c.spent, insert.excluded.spent)
    statement = insert.on_conflict_do_update(index_elements=Total._fields, set_={"spent": spent})
    return statement.returning(monthly_spending)


async def read_monthly_spending(
    tx: Transaction, *, month: str | None = None, owner_id: str | None = None
) -> Spending:
    query = select(monthly_spending).where(*matching(monthly_spending, month=month, owner_id=owner_id))
    return _by_total(await tx.connection.execute(query))


def _by_total(rows: Iterable[Any]) -> Spending:
    return {Total(row.month, row.owner_id): row.spent for row in rows}
