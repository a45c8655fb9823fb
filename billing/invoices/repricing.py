"""What last month's bills would have been under other prices."""

import dataclasses
from collections.abc import Sequence
from itertools import pairwise

from msgspec import Struct
from msgspec.structs import replace

from saltgate.billing.accounts.contract_schemas import Contract
from saltgate.billing.accounts.contracts import contract_of
from saltgate.billing.accounts.plans import subscriptions_of
from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.accounts.settings import BillingSettings, get_calendar, get_settings
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.months import Calendar, Month
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices.charges import ChargeInputs, charges_for
from saltgate.billing.invoices.repository import billed_so_far
from saltgate.billing.metering.metered import MeteredUsage, metered_by
from saltgate.billing.prices.discounted import discounted
from saltgate.billing.prices.schemas import Price
from saltgate.billing.prices.ttl import ttl_seconds


class RepricedBill(Struct, frozen=True):
    """The month's usage with the plan, the contract and today's tax, before promotional credit."""

    tenant_id: str
    currency: str
    before: Amount
    after: Amount


class Repricing(Struct, frozen=True):
    """Bills under other prices. Writes for `unsold_ttls` count as input, unsold tiers as default."""

    month: str
    bills: list[RepricedBill]
    unsold_ttls: list[str]


async def reprice_last_month(tx: Transaction, prices: Sequence[Price]) -> Repricing:
    """Bill last month again. A tenant's own price replaces any price, and a list price only list prices."""
    settings, calendar = await get_settings(tx), await get_calendar(tx)
    month = calendar.month_before(calendar.month_of(tx.now))
    change, bills = _PriceChange(prices), []
    for tenant_id, usage in (await metered_by(tx, "tenant_id", month.start, month.end)).items():
        if any(change.price_for(tenant_id, one) for one in usage):
            tenant = await get_tenant(tx, tenant_id)
            facts = await _facts(tx, tenant, settings, calendar, month, usage)
            changed = [change.applied(tenant_id, one) for one in facts.usage]
            repriced = dataclasses.replace(facts, usage=changed)
            bills.append(RepricedBill(tenant_id, tenant.currency, _total(facts), _total(repriced)))
    bills.sort(key=lambda bill: (bill.currency, -max(bill.after - bill.before, bill.before - bill.after)))
    return Repricing(month.name, bills, sorted(change.unsold_ttls))


class _PriceChange:
    def __init__(self, prices: Sequence[Price]) -> None:
        self.unsold_ttls: set[str] = set()
        in_order = sorted(prices, key=lambda price: price.effective_from)
        self._latest = {(price.model, price.currency, price.tenant_id): price for price in in_order}

    def price_for(self, tenant_id: str, used: MeteredUsage) -> Price | None:
        paid = used.price
        own = self._latest.get((paid.model, paid.currency, tenant_id))
        if own or not (listed := self._latest.get((paid.model, paid.currency, paid.tenant_id))):
            return own
        return discounted(listed, paid.discount_percent)

    def applied(self, tenant_id: str, used: MeteredUsage) -> MeteredUsage:
        if (price := self.price_for(tenant_id, used)) is None:
            return used
        # An unsold meter costs as before.
        unit_rates = (used.price.unit_rates or {}) | (price.unit_rates or {})
        # Under the old id it keeps its own line, so that the same rates round to the same bill.
        used = used._replace(price=replace(price, id=used.price.id, unit_rates=unit_rates))
        if price.tier_multipliers.of(used.tier) is None:
            used = used._replace(tier="default")
        if not used.ttl:
            return used
        if ttl := price.per_million.ttls().get(ttl_seconds(used.ttl, "ttl")):
            return used._replace(ttl=ttl)
        self.unsold_ttls.add(used.ttl)
        return used._replace(meter="uncached", ttl="")


async def _facts(
    tx: Transaction,
    tenant: Tenant,
    settings: BillingSettings,
    calendar: Calendar,
    month: Month,
    usage: list[MeteredUsage],
) -> ChargeInputs:
    subscriptions = [
        (replace(one, starts_at=max(one.starts_at, month.start)), plan)
        for one, plan in await subscriptions_of(tx, tenant.id)
        if one.starts_at < month.end and (one.ends_at or month.end) > month.start
    ]
    bounds = (moment for one, _ in subscriptions for moment in (one.starts_at, one.ends_at))
    changes = {moment for moment in bounds if moment and month.start < moment < month.end}
    if changes:  # each plan gets the usage of its own time
        usage = []
        for start, end in pairwise([month.start, *sorted(changes), month.end]):
            usage += (await metered_by(tx, "tenant_id", start, end, tenant.id))[tenant.id]
    earlier = [one for one in await billed_so_far(tx, tenant.id) if one.period_end <= month.start]
    contract = _within(await contract_of(tx, tenant.id), month)
    return ChargeInputs(tenant, settings, calendar, month.end, usage, {}, subscriptions, earlier, contract)


def _within(contract: Contract, month: Month) -> Contract:
    """The part of a contract that the month's own invoice bills."""
    charges = [
        replace(one, starts_at=max(one.starts_at, month.start))
        for one in contract.fixed_charges
        if one.kind == "recurring" or one.starts_at >= month.start
    ]
    return Contract([one for one in contract.commitments if one.last_month == month.name], charges)


def _total(facts: ChargeInputs) -> Amount:
    return Amount.sum(line.amount for line in charges_for(facts).lines)
