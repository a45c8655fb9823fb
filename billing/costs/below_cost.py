"""Compares a cost with the prices that are paid while it runs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Literal, NamedTuple, get_args

from msgspec import Struct, field

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.warnings import ChangeWarning
from saltgate.billing.costs.exchange import Exchange
from saltgate.billing.costs.schemas import Cost, TokenCosts
from saltgate.billing.prices.book import PriceBook
from saltgate.billing.prices.meters import label_of
from saltgate.billing.prices.offers import ModelOffer
from saltgate.billing.prices.schemas import Price
from saltgate.billing.prices.tiers import Tier

WarningKind = Literal["below_cost", "loss", "member_gone", "no_cost", "other_currency"]

# The default one first. A reservation's tokens are paid for by its fee.
_TIERS = "default", *(tier for tier in get_args(Tier) if tier not in ("default", "reserved"))


class RateBelowCost(Struct, frozen=True, rename={"meter": "class"}):
    """What a million tokens of a class sell for in a tier, and what they cost."""

    tier: str
    meter: str
    ttl: str | None
    price: Amount
    cost: Amount


class MarginWarning(ChangeWarning, frozen=True, omit_defaults=True):
    """A warning about a member. For `below_cost` it has the price's `rates`, and its `tenant_id` if any.

    A discounted price has `list_price_id`, `discount_percent` and the `tenant_ids` of all that pay it.
    """

    kind: WarningKind
    model: str
    member: str
    cost_id: str | None = None
    price_id: str | None = None
    tenant_id: str | None = None
    rates: list[RateBelowCost] = field(default_factory=list)
    list_price_id: str | None = None
    discount_percent: Amount | None = None
    tenant_ids: list[str] = field(default_factory=list)

    def concerns(self, tenant_id: str) -> bool:
        return tenant_id in self.tenant_ids if self.tenant_ids else self.tenant_id in (None, tenant_id)


class Payer(NamedTuple):
    name: str
    currency: str


class PaidPrice(NamedTuple):
    """A price that is paid from `since` on. A discounted one has the tenants that pay it."""

    price: Price
    since: datetime
    tenant_ids: list[str]


def paid_during(
    cost: Cost, prices: Iterable[Price], book: PriceBook, payers: Mapping[str, Payer], now: datetime
) -> Iterator[PaidPrice]:
    """The prices of the cost's model that are in force at the same time as it, from now on."""
    start = max(now, cost.effective_from)
    for price in (one for one in prices if one.model == cost.model):
        since = max(start, price.effective_from)
        if cost.covers(since) and book.latest(price.model, price.currency, price.tenant_id, since) is price:
            yield PaidPrice(price, since, [])
    discounted: dict[str, Price] = {}
    first_paid: dict[str, dict[str, datetime]] = defaultdict(dict)  # by price and tenant
    for tenant_id in book.discounted_tenants:
        for since, paid in book.paid_from(cost.model, payers[tenant_id].currency, tenant_id, start).items():
            if paid and paid.list_price_id and cost.covers(since):
                discounted[paid.id] = paid
                first_paid[paid.id].setdefault(tenant_id, since)
    for price_id, by_tenant in first_paid.items():
        yield PaidPrice(discounted[price_id], min(by_tenant.values()), sorted(by_tenant))


def comparisons(
    cost: Cost,
    paid: Iterable[PaidPrice],
    offer: ModelOffer,
    payers: Mapping[str, Payer],
    exchange: Exchange,
    now: datetime,
) -> Iterator[MarginWarning]:
    other_currencies = set()
    for price, since, tenant_ids in paid:
        currency, factor = exchange.of(price.currency)
        if currency != cost.currency:
            other_currencies.add(currency)
        elif cost.per_million and (
            rates := list(_rates_below(offer.part_of(price), factor, cost.per_million))
        ):
            whose = _whose(price, tenant_ids, payers)
            message = _below_cost_text(whose, cost, rates, since if since > now else None)
            ids = cost.id, price.id, price.tenant_id
            discount = price.list_price_id, price.discount_percent, tenant_ids
            yield MarginWarning("below_cost", message, cost.model, cost.member, *ids, rates, *discount)
    if other_currencies:
        message = (
            f"{cost.member} of {cost.model} costs {cost.currency}. Its prices in "
            f"{' and '.join(sorted(other_currencies))} cannot be compared without an exchange rate."
        )
        yield MarginWarning("other_currency", message, cost.model, cost.member, cost.id)


def _whose(price: Price, tenant_ids: Sequence[str], payers: Mapping[str, Payer]) -> str:
    if tenant_ids:
        others = f" and {len(tenant_ids) - 1:,} more" if tenant_ids[1:] else ""
        return f"With {price.discount_percent}% off for {payers[tenant_ids[0]].name}{others}, the price"
    return f"The price for {payers[price.tenant_id].name}" if price.tenant_id else "The list price"


def _rates_below(price: Price, factor: Amount, costs: TokenCosts) -> Iterator[RateBelowCost]:
    for tier in (one for one in _TIERS if price.tier_multipliers.of(one) is not None):
        for (meter, ttl), rate in price.rates(tier).by_meter.items():
            is_sold = meter == "uncached" or price.per_million.output is not None
            if is_sold and (cost := costs.rate(meter, tier)) and rate * factor < cost:
                yield RateBelowCost(tier, meter, ttl or None, rate * factor, cost)


def _below_cost_text(whose: str, cost: Cost, rates: Sequence[RateBelowCost], since: datetime | None) -> str:
    tier, *other_tiers = dict.fromkeys(one.tier for one in rates)
    figures = ", ".join(
        f"{label_of(one.meter, one.ttl)} sells for {one.price} and costs {one.cost}"
        for one in rates
        if one.tier == tier
    )
    when = f" from {since.astimezone(UTC):%Y-%m-%d %H:%M} UTC" if since else ""
    where = "" if tier == "default" else f" in the {tier} tier"
    also = f" It is below cost in other tiers too: {', '.join(other_tiers)}." if other_tiers else ""
    return (
        f"{whose} of {cost.model} is below the cost of {cost.member}{where}{when}: "
        f"{figures}, in {cost.currency} a million.{also}"
    )
