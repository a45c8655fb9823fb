"""The running totals that are kept only where a budget needs them.

A total is opened from the rollups, so it has all that was spent before. From then on, posting adds to it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy import Column, ColumnElement, Executable, ForeignKey, Table, Text, bindparam, func, select

from saltgate.billing.accounts.repository import lock_tenants
from saltgate.billing.accounts.tables import tenants
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.clock import UNIX_EPOCH
from saltgate.billing.core.store.columns import AddAmounts, AmountColumn, TimeColumn, metadata
from saltgate.billing.core.store.installation import next_revision
from saltgate.billing.core.store.transaction import Insert, Transaction
from saltgate.billing.metering.rollups import REQUEST_METER
from saltgate.billing.metering.spending import (
    ALL_MODELS,
    BudgetTotal,
    Costs,
    Spending,
    by_budget_total,
    scopes_of,
)
from saltgate.billing.metering.tables import monthly_spending, usage_rollups
from saltgate.billing.prices.repository import get_prices

FOR_EVER = UNIX_EPOCH, datetime(9000, 1, 1, tzinfo=UTC)
KEPT_FOR = timedelta(days=1)
"""How long a total outlasts its period, for the requests that were admitted in it and still run."""

budget_spending = Table(
    "budget_spending",
    metadata,
    Column("tenant_id", ForeignKey(tenants.c.id), nullable=False),
    Column("owner_id", Text, primary_key=True),  # the tenant, or one of its keys
    Column("model", Text, primary_key=True),
    Column("starts_at", TimeColumn, primary_key=True),
    Column("ends_at", TimeColumn, primary_key=True),
    Column("spent", AmountColumn, nullable=False),
)

# Built once, since every posting runs it.
_OF_OWNERS = select(budget_spending).where(budget_spending.c.owner_id.in_(bindparam("owner_ids")))


async def open_totals(tx: Transaction, totals: Collection[BudgetTotal]) -> Spending:
    """Keep these totals from now on, and return them. Opening one again changes nothing."""
    await lock_tenants(tx, {total.tenant_id for total in totals})  # so that no usage is posted meanwhile
    stored = await read_totals(tx, {total.owner_id for total in totals})
    if new := await _work_out(tx, [total for total in totals if total not in stored]):
        await tx.connection.execute(budget_spending.insert(), _rows_of(new))
        # A posting in one statement that waits for the lock cannot see the new rows. This makes it decline.
        owners = tenants.c.id.in_({total.tenant_id for total in new})
        await tx.update(tenants, owners, revision=await next_revision(tx))
    return {total: new[total] if total in new else stored[total] for total in totals}


async def add_to_totals(tx: Transaction, costs: Costs) -> Spending:
    """Add the costs to the open totals that they count in, and return those."""
    stored = await read_totals(tx, {owner_id for key in costs for owner_id in (key.tenant_id, key.key_id)})
    if not (added := by_budget_total(costs, stored)):
        return {}
    rows = await tx.connection.execute(tx.upsert(budget_spending, _add_up), _rows_of(added))
    return {BudgetTotal(*total): spent for *total, spent in rows}


async def read_totals(tx: Transaction, owner_ids: Collection[str] | None = None) -> dict[BudgetTotal, Amount]:
    """The open totals of these tenants and keys, or of all."""
    if owner_ids is None:
        return _by_total(await tx.connection.execute(select(budget_spending)))
    return _by_total(await tx.connection.execute(_OF_OWNERS, {"owner_ids": list(owner_ids)}))


async def spent_under(
    tx: Transaction, totals: Collection[BudgetTotal], owner_ids: Collection[str] | None = None
) -> dict[BudgetTotal, Amount]:
    """What these totals come to, whether they are open or not. `owner_ids` narrows the search."""
    stored = await read_totals(tx, owner_ids) if totals else {}
    return stored | await _work_out(tx, [total for total in totals if total not in stored])


async def read_ended_totals(tx: Transaction, now: datetime) -> list[BudgetTotal]:
    return list(_by_total(await tx.connection.execute(select(budget_spending).where(_has_ended(now)))))


async def delete_ended_totals(tx: Transaction, now: datetime) -> None:
    await tx.delete(budget_spending, _has_ended(now))


def _has_ended(now: datetime) -> ColumnElement[bool]:
    return budget_spending.c.ends_at < now - KEPT_FOR


async def _work_out(tx: Transaction, totals: Iterable[BudgetTotal]) -> dict[BudgetTotal, Amount]:
    alike: dict[tuple[str, datetime, datetime], list[BudgetTotal]] = defaultdict(list)
    for total in totals:
        alike[total.tenant_id, total.starts_at, total.ends_at].append(total)
    spent: dict[BudgetTotal, Amount] = {}
    for (tenant_id, start, end), some in alike.items():
        owner_ids = {total.owner_id for total in some}
        if (start, end) == FOR_EVER:
            costs = await _costs_ever(tx, owner_ids)
        else:
            costs = await _costs_between(tx, tenant_id, owner_ids, start, end)
        spent |= {total: costs[total.owner_id, total.model] for total in some}
    return spent


async def _costs_ever(tx: Transaction, owner_ids: Collection[str]) -> dict[tuple[str, str], Amount]:
    """Costs by owner, on all models. They come from the months, since years of rollups are slow to add."""
    costs: dict[tuple[str, str], Amount] = defaultdict(Amount)
    query = select(monthly_spending).where(monthly_spending.c.owner_id.in_(owner_ids))
    for month in await tx.connection.execute(query):
        costs[month.owner_id, ALL_MODELS] += month.spent
    return costs


async def _costs_between(
    tx: Transaction, tenant_id: str, owner_ids: Collection[str], start: datetime, end: datetime
) -> dict[tuple[str, str], Amount]:
    """Costs by owner and model."""
    used = usage_rollups.c
    line = used.key_id, used.model, used.price_id, used.tier, used.meter, used.ttl
    where = [used.tenant_id == tenant_id, used.start >= start, used.start < end, used.meter != REQUEST_METER]
    if tenant_id not in owner_ids:
        where.append(used.key_id.in_(owner_ids))
    query = select(*line, func.sum(used.quantity)).where(*where).group_by(*line)
    rows = (await tx.connection.execute(query)).all()
    prices = await get_prices(tx, {row.price_id for row in rows})
    costs: dict[tuple[str, str], Amount] = defaultdict(Amount)
    for key_id, model, price_id, tier, meter, ttl, quantity in rows:
        cost = prices[price_id].rates(tier).charge(meter, int(quantity), ttl)
        for scope in scopes_of(tenant_id, key_id, model):
            costs[scope] += cost
    return costs


def _add_up(insert: Insert) -> Executable:
    spent = AddAmounts(budget_spending.c.spent, insert.excluded.spent)
    statement = insert.on_conflict_do_update(
        index_elements=budget_spending.primary_key, set_={"spent": spent}
    )
    return statement.returning(budget_spending)


def _rows_of(spending: dict[BudgetTotal, Amount]) -> list[dict[str, Any]]:
    return [total._asdict() | {"spent": spent} for total, spent in spending.items()]


def _by_total(rows: Iterable[Any]) -> dict[BudgetTotal, Amount]:
    return {BudgetTotal(*total): spent for *total, spent in rows}
