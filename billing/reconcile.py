"""Works everything out again from the usage records and the ledger's entries, and compares."""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar, cast

from sqlalchemy import RowMapping, Table, select

from billing.accounts.schemas import Tenant
from billing.accounts.tables import tenants
from billing.amounts import Amount
from billing.invoices.checks import invoice_differences, number_differences
from billing.ledger.tables import ledger_entries
from billing.metering.rollups import REQUEST_METER, RollupKey, roll_up
from billing.metering.schemas import UsageRecord
from billing.metering.spending import Spending, Total, month_of, monthly_totals_of, read_monthly_spending
from billing.metering.tables import pruned_usage, usage_records, usage_rollups
from billing.prices.schemas import Price
from billing.prices.tables import prices
from billing.store.transaction import Transaction
from billing.tokens import Count, TokenClass, Tokens

Key = TypeVar("Key")
Value = TypeVar("Value")

_ROWS_AT_ONCE = 5000


@dataclass
class Reconciliation:
    tenants: int = 0
    records: int = 0
    pruned_records: int = 0
    differences: list[str] = field(default_factory=list)


async def reconcile(tx: Transaction) -> Reconciliation:
    """`tx` must be a snapshot, if a server is running."""
    checker = _Checker(tx, {price.id: price for price in await tx.all(prices, Price)})
    for tenant in await tx.all(tenants, Tenant):
        await checker.check_tenant(tenant)
    await checker.check_monthly_spending()
    checker.result.differences += await number_differences(tx)
    return checker.result


class _Checker:
    def __init__(self, tx: Transaction, prices_by_id: Mapping[str, Price]) -> None:
        self.result = Reconciliation()
        self._tx = tx
        self._prices = prices_by_id
        self._monthly: Spending = defaultdict(Amount)
        self._note = self.result.differences.append

    async def check_tenant(self, tenant: Tenant) -> None:
        self.result.tenants += 1
        quantities: Counter[RollupKey] = Counter()
        cost = Amount()
        async for rows in self._rows(usage_records, tenant):
            stamped = [UsageRecord.with_epoch(row) for row in rows]
            quantities.update(roll_up(stamped))
            for record, _ in stamped:
                self._check_record(record)
                cost += record.cost
        for key, quantity in (await self._quantities(pruned_usage, tenant)).items():
            quantities[key] += quantity
            cost += self._count_pruned(key, quantity)
        await self._check_rollups(tenant, quantities)
        await self._check_ledger(tenant, cost)
        self.result.differences += await invoice_differences(self._tx, tenant.id, self._prices)

    async def check_monthly_spending(self) -> None:
        stored = await read_monthly_spending(self._tx)
        for total, found, expected in _unequal(stored, self._monthly, Amount()):
            self._note(
                f"{total.owner_id}: spending in {total.month} is {found}, but its records cost {expected}"
            )

    def _check_record(self, record: UsageRecord) -> None:
        self.result.records += 1
        for total in monthly_totals_of(record):
            self._monthly[total] += record.cost
        cost = self._cost(record.id, self._prices[record.price_id], record.tier, record.tokens)
        if cost not in (None, record.cost):
            self._note(f"{record.id}: its cost is {record.cost}, but its tokens at its price cost {cost}")

    def _count_pruned(self, key: RollupKey, quantity: int) -> Amount:
        """Returns what that part of the deleted records cost."""
        if key.meter == REQUEST_METER:
            self.result.pruned_records += quantity
            return Amount()
        tokens = Tokens.total([Count(cast(TokenClass, key.meter), key.ttl, quantity)])
        subject = f"{key.tenant_id}, pruned at {key.start.isoformat()}"
        cost = self._cost(subject, self._prices[key.price_id], key.tier, tokens) or Amount()
        for owner_id in (key.tenant_id, key.key_id):
            self._monthly[Total(month_of(key.start), owner_id)] += cost
        return cost

    def _cost(self, subject: str, price: Price, tier: str, tokens: Tokens) -> Amount | None:
        if price.tier_multipliers.of(tier) is None:
            self._note(f"{subject}: {price.id} does not sell the tier {tier}")
        elif unpriced := tokens.cache_write.keys() - price.per_million.cache_write.keys():
            self._note(f"{subject}: {price.id} has no rate for writes of {min(unpriced)}")
        else:
            return price.rates(tier).cost(tokens)
        return None

    async def _quantities(self, table: Table, tenant: Tenant) -> dict[RollupKey, int]:
        return {
            RollupKey(*(row[name] for name in RollupKey._fields)): row["quantity"]
            async for rows in self._rows(table, tenant)
            for row in rows
        }

    async def _check_rollups(self, tenant: Tenant, quantities: Mapping[RollupKey, int]) -> None:
        stored = await self._quantities(usage_rollups, tenant)
        for key, found, expected in _unequal(stored, quantities, 0):
            line = " ".join(filter(None, (key.start.isoformat(), key.key_id, key.model, key.meter, key.ttl)))
            self._note(f"{tenant.id}: the rollup {line} is {found}, but its records come to {expected}")

    async def _check_ledger(self, tenant: Tenant, cost: Amount) -> None:
        balance = charged = Amount()
        async for rows in self._rows(ledger_entries, tenant):
            for entry in rows:
                balance = (
                    balance + entry["amount"] if entry["credit"] == "tenant" else balance - entry["amount"]
                )
                if entry["kind"] == "usage":
                    charged += entry["amount"]
        if charged != cost:
            self._note(f"{tenant.id}: the ledger charges {charged} for usage, but its records cost {cost}")
        if tenant.spent != cost:
            self._note(f"{tenant.id}: its total spent is {tenant.spent}, but its records cost {cost}")
        if tenant.balance != balance:
            self._note(f"{tenant.id}: its balance is {tenant.balance}, but its ledger comes to {balance}")

    async def _rows(self, table: Table, tenant: Tenant) -> AsyncIterator[Sequence[RowMapping]]:
        async with self._tx.connection.stream(select(table).where(table.c.tenant_id == tenant.id)) as result:
            async for rows in result.mappings().partitions(_ROWS_AT_ONCE):
                yield rows


def _unequal(
    found: Mapping[Key, Value], expected: Mapping[Key, Value], zero: Value
) -> Iterator[tuple[Key, Value, Value]]:
    for key in {**found, **expected}:
        if found.get(key, zero) != expected.get(key, zero):
            yield key, found.get(key, zero), expected.get(key, zero)
