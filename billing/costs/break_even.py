"""The volume from which paying by the hour beats paying by the token."""

import asyncio
import math
from collections import Counter
from collections.abc import Sequence
from datetime import datetime, timedelta
from fractions import Fraction
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import rounded_to
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.fields import Label, checked_currency
from saltgate.billing.core.store.transaction import Transaction, matching
from saltgate.billing.costs.query import MarginQuery
from saltgate.billing.costs.repository import all_costs
from saltgate.billing.costs.schemas import Cost, TokenCosts
from saltgate.billing.metering.metered import MeteredUsage, total_usage, with_prices
from saltgate.billing.metering.repository import rollups_between, sum_rollups
from saltgate.billing.metering.tables import usage_rollups
from saltgate.billing.models.repository import definitions
from saltgate.billing.prices.meters import TOKEN_CLASSES
from saltgate.billing.prices.tokens import Tokens
from saltgate.billing.prices.usage import Usage

_Count = Annotated[int, Meta(ge=0, le=10**15)]
_Mix = Counter[tuple[str, str]]  # tokens by class and tier

_HOUR = timedelta(hours=1)
_RATE_PLACES = 6


class Mix(Struct, frozen=True, forbid_unknown_fields=True):
    """Tokens in the proportions that are expected, such as those of one usual request."""

    input: _Count = 0
    cache_read: _Count = 0
    output: _Count = 0


class WhatIf(Struct, frozen=True, forbid_unknown_fields=True):
    """Costs to compare with a model's own and with each other. `mix` stands in for its real traffic's."""

    model: Label
    per_hour: Amount | None = None
    per_million: TokenCosts | None = None
    currency: str = "USD"
    mix: Mix | None = None


class Comparison(Struct, frozen=True):
    """A member that is paid by the token, or with a null `member` the what-if.

    `per_million` is its cost at the mix. From `break_even_tokens_per_hour` on, the machine costs no more.
    That is null if tokens are free or the currencies differ, and all three are null without any mix.
    """

    member: str | None
    currency: str
    per_million: Amount | None
    break_even_tokens_per_hour: int | None
    cheaper_now: Literal["per_hour", "per_million"] | None


class Machine(Struct, frozen=True):
    """A member that is paid by the hour. The what-if has a null `member`, and all of the model's volume.

    From `profitable_tokens_per_hour` on, what tenants paid for a token on average covers its cost.
    """

    member: str | None
    per_hour: Amount
    currency: str
    tokens_per_hour: int
    profitable_tokens_per_hour: int | None
    against: list[Comparison]


class BreakEven(Struct, frozen=True):
    """A model's machines. A volume is a mean, from the first use within the range to the range's end."""

    model: str
    mix: Tokens
    tokens_per_hour: int
    machines: list[Machine]


class BreakEvenReport(Struct, frozen=True, rename={"start": "from", "end": "to"}):
    start: datetime
    end: datetime
    exchange: list[str]
    data: list[BreakEven]


class _Offer(NamedTuple):
    member: str | None
    currency: str
    per_hour: Amount | None
    per_million: TokenCosts | None


async def break_even_report(
    tx: Transaction, query: MarginQuery, what_if: WhatIf | None = None
) -> BreakEvenReport:
    """Compares the costs that are in force, at the traffic of the range. Only models with a machine show."""
    only, (start, end) = what_if.model if what_if else query.model, query.span(tx.now)
    costs, rows = await all_costs(tx), []
    models = sorted({*await definitions(tx), *(one.model for one in costs)})
    if only not in (None, *models):
        known = ", ".join(models) or "none"
        raise InvalidInputError.of("model", f"must name a model, not {only!r}. The models: {known}.")
    for name in models if only is None else [only]:
        own = [query.exchange.cost(one) for one in costs if one.model == name and one.status == "current"]
        offers = _offers(own, what_if, query)
        if any(one.per_hour is not None for one in offers):
            where = [*await rollups_between(tx, None, start, end), *matching(usage_rollups, model=name)]
            sums = await sum_rollups(tx, *where, usage_rollups.c.meter.in_(TOKEN_CLASSES), by=["member"])
            used, mix = await with_prices(tx, sums), what_if.mix if what_if else None
            rows.append(await asyncio.to_thread(_break_even, name, offers, used, mix, query, end))
    return BreakEvenReport(start, end, query.exchange.texts, rows)


def _offers(costs: Sequence[Cost], what_if: WhatIf | None, query: MarginQuery) -> list[_Offer]:
    by_name = sorted(costs, key=lambda one: one.member)
    offers = [_Offer(one.member, one.currency, one.per_hour, one.per_million) for one in by_name]
    if what_if is None:
        return offers
    if what_if.mix == Mix():
        raise InvalidInputError.of("mix", "must have some tokens.")
    currency, rate = query.exchange.of(checked_currency(what_if.currency))
    per_hour, per_million = what_if.per_hour, what_if.per_million
    offers.append(
        _Offer(None, currency, per_hour and per_hour * rate, per_million and per_million.times(rate))
    )
    if all(one.per_hour is None for one in offers):
        raise InvalidInputError.of(
            "per_hour", f"is needed: no member of {what_if.model!r} has an hourly cost."
        )
    return offers


def _break_even(
    model: str,
    offers: Sequence[_Offer],
    used: Sequence[MeteredUsage],
    expected: Mix | None,
    query: MarginQuery,
    end: datetime,
) -> BreakEven:
    mix: _Mix = Counter()
    if expected:
        tokens = Tokens(expected.input, expected.cache_read, output=expected.output)
        mix.update({(meter, "default"): count for (meter, _), count in Usage.of(tokens).items()})
    else:
        tokens = total_usage(used).tokens
        for one in used:
            mix[one.meter, one.tier] += one.quantity
    machines = []
    for machine in offers:
        if machine.per_hour is not None:
            volume = _volume([one for one in used if machine.member in (None, one.owner_id)], end)
            profitable = _tokens_for(machine.per_hour, _revenue_per_token(used, machine.currency, query))
            against = [_compared(machine, volume, one, mix) for one in offers if one.per_million]
            terms = machine.member, machine.per_hour, machine.currency
            machines.append(Machine(*terms, math.floor(volume), profitable, against))
    return BreakEven(model, tokens, math.floor(_volume(used, end)), machines)


def _compared(machine: _Offer, volume: Fraction, other: _Offer, mix: _Mix) -> Comparison:
    assert machine.per_hour is not None
    assert other.per_million
    if not mix.total():
        return Comparison(other.member, other.currency, None, None, None)
    rates = [(other.per_million.rate(meter, tier) or Amount(), count) for (meter, tier), count in mix.items()]
    per_million = Amount.sum_of_products(rates).fraction / mix.total()
    shown, per_token = rounded_to(per_million, _RATE_PLACES), per_million / 10**6
    if other.currency != machine.currency:
        return Comparison(other.member, other.currency, shown, None, None)
    is_worth_it = volume * per_token >= machine.per_hour.fraction
    break_even = _tokens_for(machine.per_hour, per_token)
    return Comparison(
        other.member, other.currency, shown, break_even, "per_hour" if is_worth_it else "per_million"
    )


def _volume(used: Sequence[MeteredUsage], end: datetime) -> Fraction:
    if not used:
        return Fraction()
    hours = Fraction((end - min(one.start for one in used)) / _HOUR)  # whole quarters, so the float is exact
    return sum(one.quantity for one in used) / hours


def _revenue_per_token(used: Sequence[MeteredUsage], currency: str, query: MarginQuery) -> Fraction:
    """The mean over the tokens that were sold in `currency`."""
    revenue, tokens = Amount(), 0
    for one in used:
        sold_in, factor = query.exchange.of(one.price.currency)
        if sold_in == currency:
            revenue, tokens = revenue + one.cost * factor, tokens + one.quantity
    return revenue.fraction / (tokens or 1)


def _tokens_for(amount: Amount, per_token: Fraction) -> int | None:
    return math.ceil(amount.fraction / per_token) if per_token else None
