"""The lines of an invoice that bill usage."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.clock import QUARTER_HOUR
from saltgate.billing.core.currencies import rounded
from saltgate.billing.invoices.schemas import CacheSavings, InvoiceLine
from saltgate.billing.metering.metered import MeteredUsage, cost_over_input, total_usage
from saltgate.billing.prices.meters import METERS, label_of
from saltgate.billing.prices.ttl import ttl_seconds


def usage_lines(usage: Iterable[MeteredUsage], currency: str, until: datetime) -> list[InvoiceLine]:
    """One line for each model, price, tier, meter and TTL."""
    groups: dict[tuple[str, ...], list[MeteredUsage]] = defaultdict(list)
    for one in usage:
        groups[one.price.id, one.tier, one.meter, one.ttl].append(one)
    return [_line(group, currency, until) for group in sorted(groups.values(), key=_order)]


def cache_savings(usage: Sequence[MeteredUsage], currency: str | None) -> CacheSavings:
    """What the cache saved against the input rate: rounded for the `currency`, or exact without one."""
    saved, premium = -cost_over_input(usage, "cache_read"), cost_over_input(usage, "cache_write")
    if currency:
        saved, premium = rounded(saved, currency), rounded(premium, currency)
    tokens = total_usage(usage).tokens
    return CacheSavings(tokens.cache_read, sum(tokens.cache_write.values()), saved, premium, saved - premium)


def _order(group: Sequence[MeteredUsage]) -> tuple[object, ...]:
    one, price = group[0], group[0].price
    seconds = ttl_seconds(one.ttl, "ttl") if one.ttl else 0
    return price.model, price.effective_from, price.id, one.tier, list(METERS).index(one.meter), seconds


def _line(group: Sequence[MeteredUsage], currency: str, until: datetime) -> InvoiceLine:
    first, last = min(one.start for one in group), max(one.start for one in group)
    whole = group[0]._replace(start=first, quantity=sum(one.quantity for one in group))
    end = min(last + QUARTER_HOUR, until) if until > last else last + QUARTER_HOUR
    return usage_line(whole, rounded(whole.cost, currency), end)


def usage_line(usage: MeteredUsage, amount: Amount, end: datetime) -> InvoiceLine:
    tier = "" if usage.tier == "default" else f", {usage.tier}"
    off = f", {percent}% off" if (percent := usage.price.discount_percent) else ""
    return InvoiceLine(
        kind="usage",
        description=f"{usage.price.model}, {label_of(usage.meter, usage.ttl)}{tier}{off}",
        amount=amount,
        period_start=usage.start,
        period_end=end,
        quantity=usage.quantity,
        unit_price=usage.price.rates(usage.tier).rate(usage.meter, usage.ttl),
        model=usage.price.model,
        meter=usage.meter,
        ttl=usage.ttl or None,
        tier=usage.tier,
        price_id=usage.price.id,
    )
