"""What last month's bills would have been under other prices."""

import dataclasses
from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise

from msgspec import Struct
from msgspec.structs import replace

from billing.accounts.repository import get_tenant
from billing.accounts.schemas import Tenant
from billing.amounts import Amount
from billing.invoices.charges import Facts, charges_for
from billing.invoices.months import Month
from billing.metering.metered import Metered, metered_by_tenant
from billing.plans.repository import subscriptions_of
from billing.prices.schemas import Price
from billing.prices.ttl import ttl_seconds
from billing.settings.schemas import BillingSettings
from billing.settings.service import get_settings
from billing.store.transaction import Transaction


class RepricedBill(Struct, frozen=True):
    """The month's usage with the plan's lines and today's tax, before promotional credit."""

    tenant_id: str
    currency: str
    before: Amount
    after: Amount


class Repricing(Struct, frozen=True):
    """Writes for `unsold_ttls` would have been refused. They count as input, and unsold tiers as default."""

    month: str
    bills: list[RepricedBill]
    unsold_ttls: list[str]


async def reprice_last_month(tx: Transaction, prices: Sequence[Price]) -> Repricing:
    """A tenant's own price replaces all that it paid for the model, and a list price only list prices."""
    settings = await get_settings(tx)
    month = Month.containing(tx.now, settings.zone).before(settings.zone)
    change, bills = _Change(prices), []
    for tenant_id, usage in (await metered_by_tenant(tx, month.start, month.end)).items():
        if any(change.price_for(tenant_id, one) for one in usage):
            tenant = await get_tenant(tx, tenant_id)
            facts = await _facts(tx, tenant, settings, month, usage)
            repriced = dataclasses.replace(
                facts, usage=[change.applied(tenant_id, one) for one in facts.usage]
            )
            bills.append(RepricedBill(tenant_id, tenant.currency, _total(facts), _total(repriced)))
    bills.sort(key=lambda bill: (bill.currency, -max(bill.after - bill.before, bill.before - bill.after)))
    return Repricing(month.name, bills, sorted(change.unsold_ttls))


class _Change:
    def __init__(self, prices: Sequence[Price]) -> None:
        self.unsold_ttls: set[str] = set()
        in_order = sorted(prices, key=lambda price: price.effective_from)
        self._latest = {(price.model, price.currency, price.tenant_id): price for price in in_order}

    def price_for(self, tenant_id: str, used: Metered) -> Price | None:
        paid = used.price
        own = self._latest.get((paid.model, paid.currency, tenant_id))
        return own or self._latest.get((paid.model, paid.currency, paid.tenant_id))

    def applied(self, tenant_id: str, used: Metered) -> Metered:
        if (price := self.price_for(tenant_id, used)) is None:
            return used
        # Under the old id it keeps its own line, so that the same rates round to the same bill.
        used = used._replace(
            price=replace(used.price, per_million=price.per_million, tier_multipliers=price.tier_multipliers)
        )
        if price.tier_multipliers.of(used.tier) is None:
            used = used._replace(tier="default")
        if not used.ttl:
            return used
        if ttl := price.per_million.ttls().get(ttl_seconds(used.ttl, "ttl")):
            return used._replace(ttl=ttl)
        self.unsold_ttls.add(used.ttl)
        return used._replace(token_class="uncached", ttl="")


async def _facts(
    tx: Transaction, tenant: Tenant, settings: BillingSettings, month: Month, usage: list[Metered]
) -> Facts:
    subscriptions = [
        (replace(one, starts_at=max(one.starts_at, month.start)), plan)
        for one, plan in await subscriptions_of(tx, tenant.id)
        if one.starts_at < month.end and (one.ends_at or month.end) > month.start
    ]
    changes: set[datetime] = {
        moment
        for one, _ in subscriptions
        for moment in (one.starts_at, one.ends_at)
        if moment and month.start < moment < month.end
    }
    if changes:  # each plan gets the usage of its own time
        usage = []
        for start, end in pairwise([month.start, *sorted(changes), month.end]):
            usage += (await metered_by_tenant(tx, start, end, tenant.id))[tenant.id]
    return Facts(tenant, settings, month.end, usage, {}, subscriptions, [])


def _total(facts: Facts) -> Amount:
    return Amount.sum(line.amount for line in charges_for(facts).lines)
