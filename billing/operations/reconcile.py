"""Works everything out again from the usage records and the ledger's entries, and compares."""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import TypeVar

from msgspec.structs import replace
from sqlalchemy import RowMapping, Table, select

from saltgate.billing.accounting.usage_totals import usage_between
from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.accounts.tables import tenants
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.months import Calendar
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices.checks import invoice_differences, number_differences
from saltgate.billing.ledger.service import ledger_entries
from saltgate.billing.metering.attribution.checks import AttributionCheck
from saltgate.billing.metering.attribution.tables import attributed_spending, attributed_usage
from saltgate.billing.metering.budget_totals import FOR_EVER, read_totals
from saltgate.billing.metering.partitions.locks import hold_partitions
from saltgate.billing.metering.repository import pruning_horizon
from saltgate.billing.metering.rollups import REQUEST_METER, Rollup, roll_up
from saltgate.billing.metering.schemas import UsageRecord
from saltgate.billing.metering.spending import (
    BudgetTotal,
    CostKey,
    Costs,
    MonthlySpending,
    Total,
    by_budget_total,
    by_month,
    read_monthly_spending,
)
from saltgate.billing.metering.tables import pruned_usage, usage_records, usage_rollups
from saltgate.billing.prices.schemas import Price
from saltgate.billing.prices.tables import prices
from saltgate.billing.prices.usage import Usage

Key = TypeVar("Key")
Value = TypeVar("Value")

_ROWS_AT_ONCE = 5000


@dataclass
class Reconciliation:
    tenants: int = 0
    records: int = 0
    pruned_records: int = 0
    differences: list[str] = field(default_factory=list)


async def reconcile(database: Database) -> Reconciliation:
    """Find every difference in the books. It reads one snapshot, so a server may be running."""
    async with database.snapshot() as tx:
        await hold_partitions(tx)
        budget_totals: dict[str, dict[BudgetTotal, Amount]] = defaultdict(dict)  # by tenant
        for total, spent in (await read_totals(tx)).items():
            budget_totals[total.tenant_id][total] = spent
        prices_by_id = {price.id: price for price in await tx.all(prices, Price)}
        checker = _Checker(tx, prices_by_id, await get_calendar(tx), await pruning_horizon(tx))
        for tenant in await tx.all(tenants, Tenant):
            await checker.check_tenant(tenant, budget_totals[tenant.id])
        await checker.check_monthly_spending()
        checker.result.differences += await number_differences(tx)
    return checker.result


class _Checker:
    def __init__(
        self, tx: Transaction, prices_by_id: Mapping[str, Price], calendar: Calendar, horizon: datetime | None
    ) -> None:
        self.result = Reconciliation()
        self._tx = tx
        self._prices = prices_by_id
        self._calendar = calendar
        self._horizon = horizon
        self._monthly: MonthlySpending = {}
        self._costs: Costs = defaultdict(Amount)  # of the tenant that is being checked
        self._note = self.result.differences.append

    async def check_tenant(self, tenant: Tenant, budget_totals: Mapping[BudgetTotal, Amount]) -> None:
        self.result.tenants += 1
        expected: Counter[Rollup] = Counter()
        self._costs.clear()
        by_name = AttributionCheck(self._calendar, self._horizon)
        async for rows in self._rows(usage_records, tenant):
            stamped = [UsageRecord.with_epoch(row) for row in rows]
            expected.update(_by_key(roll_up(stamped)))
            by_name.add_records(record for record, _ in stamped)
            for record, _ in stamped:
                self._check_record(record)
        for key, quantity in (await self._stored(pruned_usage, tenant)).items():
            expected[key] += quantity
            self._count_pruned(key, quantity)
        for key, found, summed in _unequal(await self._stored(usage_rollups, tenant), expected, 0):
            line = " ".join(filter(None, (key.start.isoformat(), key.key_id, key.model, key.meter, key.ttl)))
            self._note(f"{tenant.id}: the rollup {line} is {found}, but its records come to {summed}")
        await self._check_attribution(tenant, by_name)
        await self._check_ledger(tenant, Amount.sum(self._costs.values()))
        self._monthly |= by_month(self._costs, self._calendar)
        self._check_budget_totals(budget_totals)
        self.result.differences += await invoice_differences(self._tx, tenant, self._prices)

    async def check_monthly_spending(self) -> None:
        stored = await read_monthly_spending(self._tx)
        for total, found, expected in _unequal(stored, self._monthly, Amount()):
            self._note_spending(total, found, expected)

    async def _check_attribution(self, tenant: Tenant, check: AttributionCheck) -> None:
        async for rows in self._rows(attributed_usage, tenant):
            check.add_usage(rows)
        async for rows in self._rows(attributed_spending, tenant):
            check.add_spending(rows)
        self.result.differences += [f"{tenant.id}: {difference}" for difference in check.differences()]

    def _check_budget_totals(self, stored: Mapping[BudgetTotal, Amount]) -> None:
        for total, found, expected in _unequal(stored, by_budget_total(self._costs, stored), Amount()):
            self._note_spending(total, found, expected)

    def _note_spending(self, total: Total | BudgetTotal, found: Amount, expected: Amount) -> None:
        self._note(f"{total.owner_id}: spending {_scope(total)} is {found}, but its records cost {expected}")

    def _check_record(self, record: UsageRecord) -> None:
        self.result.records += 1
        self._costs[CostKey.of(record)] += record.cost
        cost = self._cost(record.id, self._prices[record.price_id], record.tier, record.usage)
        if cost not in (None, record.cost):
            self._note(f"{record.id}: its cost is {record.cost}, but its tokens at its price cost {cost}")

    def _count_pruned(self, key: Rollup, quantity: int) -> None:
        if key.meter == REQUEST_METER:
            self.result.pruned_records += quantity
            return
        usage = Usage({(key.meter, key.ttl): quantity})
        subject = f"{key.tenant_id}, pruned at {key.start.isoformat()}"
        cost = self._cost(subject, self._prices[key.price_id], key.tier, usage) or Amount()
        self._costs[CostKey(key.tenant_id, key.key_id, key.model, key.start)] += cost

    def _cost(self, subject: str, price: Price, tier: str, usage: Usage) -> Amount | None:
        if price.tier_multipliers.of(tier) is None:
            self._note(f"{subject}: {price.id} does not sell the tier {tier}")
        elif unpriced := usage.keys() - price.rates(tier).by_meter.keys():
            meter, ttl = min(unpriced)
            self._note(f"{subject}: {price.id} has no rate for {f'writes of {ttl}' if ttl else meter}")
        else:
            return price.rates(tier).cost(usage)
        return None

    async def _stored(self, table: Table, tenant: Tenant) -> dict[Rollup, int]:
        rows = [row async for some in self._rows(table, tenant) for row in some]
        return _by_key(Rollup(*(row[name] for name in Rollup.__struct_fields__)) for row in rows)

    async def _check_ledger(self, tenant: Tenant, cost: Amount) -> None:
        balance = charged = Amount()
        async for rows in self._rows(ledger_entries, tenant):
            for entry in rows:
                balance += entry["amount"] if entry["credit"] == "tenant" else -entry["amount"]
                if entry["kind"] == "usage":
                    charged += entry["amount"]
        if charged != cost:
            self._note(f"{tenant.id}: the ledger charges {charged} for usage, but its records cost {cost}")
        if (
            totalled := Amount.sum((await usage_between(self._tx, tenant.id, None, None)).values())
        ) != charged:
            self._note(f"{tenant.id}: the ledger charges {charged} for usage, but its totals say {totalled}")
        if tenant.spent != cost:
            self._note(f"{tenant.id}: its total spent is {tenant.spent}, but its records cost {cost}")
        if tenant.balance != balance:
            self._note(f"{tenant.id}: its balance is {tenant.balance}, but its ledger comes to {balance}")

    async def _rows(self, table: Table, tenant: Tenant) -> AsyncIterator[Sequence[RowMapping]]:
        async with self._tx.connection.stream(select(table).where(table.c.tenant_id == tenant.id)) as result:
            async for rows in result.mappings().partitions(_ROWS_AT_ONCE):
                yield rows


def _scope(total: Total | BudgetTotal) -> str:
    if isinstance(total, Total):
        return f"in {total.month}"
    if (total.starts_at, total.ends_at) == FOR_EVER:
        return "in all"
    return (
        f"on {total.model or 'all models'} from {total.starts_at.isoformat()} to {total.ends_at.isoformat()}"
    )


def _by_key(rollups: Iterable[Rollup]) -> dict[Rollup, int]:
    return {replace(rollup, quantity=0): rollup.quantity for rollup in rollups}


def _unequal(
    found: Mapping[Key, Value], expected: Mapping[Key, Value], zero: Value
) -> Iterator[tuple[Key, Value, Value]]:
    for key in {**found, **expected}:
        if found.get(key, zero) != expected.get(key, zero):
            yield key, found.get(key, zero), expected.get(key, zero)
