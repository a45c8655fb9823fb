from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import get_args

from billing.amounts import Amount
from billing.currencies import rounded
from billing.invoices.schemas import CacheSavings, Line
from billing.metering.metered import Metered
from billing.metering.rollups import WIDTH
from billing.prices.ttl import ttl_seconds
from billing.tokens import TokenClass, describe_tokens

_CLASS_ORDER = get_args(TokenClass)


def usage_lines(usage: Iterable[Metered], currency: str, until: datetime) -> list[Line]:
    """One for each model, price, tier, class and TTL."""
    groups: dict[tuple[str, ...], list[Metered]] = defaultdict(list)
    for one in usage:
        groups[one.price.id, one.tier, one.token_class, one.ttl].append(one)
    return [_line(group, currency, until) for group in sorted(groups.values(), key=_order)]


def cache_savings(usage: Sequence[Metered], currency: str | None) -> CacheSavings:
    """Rounded for the `currency`, or exact without one."""

    def over_input(token_class: TokenClass) -> tuple[int, Amount]:
        these = [one for one in usage if one.token_class == token_class]
        extra = Amount.sum(
            one.cost - one.price.rates(one.tier).input.per_million(one.tokens) for one in these
        )
        return sum(one.tokens for one in these), rounded(extra, currency) if currency else extra

    (read, less), (written, more) = over_input("cache_read"), over_input("cache_write")
    return CacheSavings(read, written, -less, more, -less - more)


def _order(group: Sequence[Metered]) -> tuple[object, ...]:
    _, price, tier, token_class, ttl, _ = group[0]
    seconds = ttl_seconds(ttl, "ttl") if ttl else 0
    return price.model, price.effective_from, price.id, tier, _CLASS_ORDER.index(token_class), seconds


def _line(group: Sequence[Metered], currency: str, until: datetime) -> Line:
    whole = group[0]._replace(tokens=sum(one.tokens for one in group))
    first, last = min(one.start for one in group), max(one.start for one in group)
    end = min(last + WIDTH, until) if until > last else last + WIDTH
    return usage_line(whole._replace(start=first), rounded(whole.cost, currency), end)


def usage_line(whole: Metered, amount: Amount, end: datetime) -> Line:
    return Line(
        kind="usage",
        description=describe_tokens(whole.price.model, whole.tier, whole.token_class, whole.ttl),
        amount=amount,
        period_start=whole.start,
        period_end=end,
        quantity=whole.tokens,
        unit_price=whole.price.rates(whole.tier).rate(whole.token_class, whole.ttl),
        model=whole.price.model,
        token_class=whole.token_class,
        ttl=whole.ttl or None,
        tier=whole.tier,
        price_id=whole.price.id,
    )
