"""What an operator should know about the prices and costs that are in force, or that are to come."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Literal, get_args

from msgspec import Struct
from msgspec.structs import asdict, replace

from saltgate.billing.accounts.repository import NamesById
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.costs.exchange import Exchange
from saltgate.billing.costs.repository import all_costs
from saltgate.billing.costs.schemas import Cost, TokenCosts
from saltgate.billing.models.repository import definitions
from saltgate.billing.models.schemas import ModelDefinition
from saltgate.billing.prices.book import PriceBook
from saltgate.billing.prices.importing.schemas import PriceImport, RowProblem
from saltgate.billing.prices.meters import label_of
from saltgate.billing.prices.repository import all_prices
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


class MarginWarning(Struct, frozen=True, omit_defaults=True):
    """A warning about a member. For `below_cost` it has the price's `rates`, and its `tenant_id` if any."""

    kind: WarningKind
    message: str
    model: str
    member: str
    cost_id: str | None = None
    price_id: str | None = None
    tenant_id: str | None = None
    rates: list[RateBelowCost] = []


class CostWithWarnings(Cost, frozen=True):
    """A cost that was just set, with the prices that are below it or cannot be compared with it."""

    warnings: list[MarginWarning]


async def standing_warnings(tx: Transaction, model: str | None, exchange: Exchange) -> list[MarginWarning]:
    costs = [
        exchange.cost(one) for one in await all_costs(tx, model) if one.status in ("current", "scheduled")
    ]
    served = await _served(tx, model)
    found = [
        *await _comparisons(tx, served, costs, exchange),
        *_gone(served, costs),
        *_missing(served, costs),
    ]
    return sorted(found, key=lambda one: (one.kind, one.model, one.member, one.message))


async def with_warnings(tx: Transaction, cost: Cost) -> CostWithWarnings:
    warnings = await standing_warnings(tx, cost.model, Exchange())
    return CostWithWarnings(**asdict(cost), warnings=[one for one in warnings if one.cost_id == cost.id])


async def warnings_for_prices(tx: Transaction, prices: Sequence[Price]) -> list[MarginWarning]:
    """Which of the prices are below a cost. They need not have been stored."""
    found = await _comparisons(tx, await _served(tx, None), await all_costs(tx), Exchange(), prices)
    theirs = {price.id for price in prices}
    return [one for one in found if one.price_id in theirs]


async def with_cost_warnings(tx: Transaction, result: PriceImport) -> PriceImport:
    """An import's outcome, with a warning at each row whose price is below a cost."""
    rows = {one.price.id: one.row for one in result.prices}
    found = await warnings_for_prices(tx, [one.price for one in result.prices])
    problems = [RowProblem(rows[one.price_id], None, one.message) for one in found if one.price_id]
    return replace(result, warnings=sorted([*result.warnings, *problems], key=lambda one: one.row))


async def _served(tx: Transaction, model: str | None) -> dict[str, ModelDefinition]:
    models = (await definitions(tx)).values()
    return {one.name: one for one in models if model in (None, one.name) and not one.is_retired(tx.now)}


def _is_served(served: dict[str, ModelDefinition], cost: Cost) -> bool:
    return cost.model in served and cost.member in served[cost.model].member_names


async def _comparisons(
    tx: Transaction,
    served: dict[str, ModelDefinition],
    costs: Iterable[Cost],
    exchange: Exchange,
    proposed: Sequence[Price] = (),
) -> list[MarginWarning]:
    """Compares each cost with each price that is in force at the same time, from now on."""
    if not (costs := [one for one in costs if _is_served(served, one)]):
        return []
    prices = {price.id: price for price in (*await all_prices(tx), *proposed)}.values()
    book, tenants, found = PriceBook(prices), (await NamesById.read(tx, None)).tenants, []
    for cost in costs:
        other_currencies = set()
        for price in (one for one in prices if one.model == cost.model):
            since = max(tx.now, price.effective_from, cost.effective_from)
            if (
                not cost.covers(since)
                or book.latest(price.model, price.currency, price.tenant_id, since) is not price
            ):
                continue
            currency, factor = exchange.of(price.currency)
            on_sale = served[cost.model].offer.part_of(price)
            if currency != cost.currency:
                other_currencies.add(currency)
            elif cost.per_million and (rates := list(_rates_below(on_sale, factor, cost.per_million))):
                whose = f"The price for {tenants[price.tenant_id]}" if price.tenant_id else "The list price"
                message = _below_cost_text(whose, cost, rates, since if since > tx.now else None)
                ids = cost.id, price.id, price.tenant_id
                found.append(MarginWarning("below_cost", message, cost.model, cost.member, *ids, rates))
        if other_currencies:
            message = (
                f"{cost.member} of {cost.model} costs {cost.currency}. Its prices in "
                f"{' and '.join(sorted(other_currencies))} cannot be compared without an exchange rate."
            )
            found.append(MarginWarning("other_currency", message, cost.model, cost.member, cost.id))
    return found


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


def _gone(served: dict[str, ModelDefinition], costs: Iterable[Cost]) -> Iterator[MarginWarning]:
    """A machine is paid for until it is given back, which only the operator knows. So its cost runs on."""
    for cost in costs:
        if cost.per_hour and not cost.ends_at and not _is_served(served, cost):
            message = (
                f"{cost.member} serves {cost.model} no more, but still costs {cost.per_hour} {cost.currency} "
                "an hour. End the cost at the time when you stopped paying."
            )
            yield MarginWarning("member_gone", message, cost.model, cost.member, cost.id)


def _missing(served: dict[str, ModelDefinition], costs: Iterable[Cost]) -> Iterator[MarginWarning]:
    known = {(one.model, one.member) for one in costs if one.status == "current"}
    for model in served.values():
        for member in (one for one in model.member_names if (model.name, one) not in known):
            message = f"{member} of {model.name} has no cost, so its margin is unknown."
            yield MarginWarning("no_cost", message, model.name, member)
