"""What an operator should know about the prices and costs that are in force, or that are to come."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace
from sqlalchemy import select

from saltgate.billing.accounts.tables import tenants
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.costs.below_cost import MarginWarning, Payer, comparisons, paid_during
from saltgate.billing.costs.exchange import Exchange
from saltgate.billing.costs.repository import all_costs
from saltgate.billing.costs.schemas import Cost
from saltgate.billing.models.repository import definitions
from saltgate.billing.models.schemas import ModelDefinition
from saltgate.billing.prices.book import PriceBook
from saltgate.billing.prices.importing.schemas import PriceImport, RowProblem
from saltgate.billing.prices.repository import all_discounts, all_prices
from saltgate.billing.prices.schemas import Discount, Price

_MOST_FOR_A_PRICE = 5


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


async def warnings_for_cost(tx: Transaction, cost: Cost) -> list[MarginWarning]:
    """The prices that are below the cost, or cannot be compared with it."""
    return [one for one in await standing_warnings(tx, cost.model, Exchange()) if one.cost_id == cost.id]


async def warnings_for_prices(tx: Transaction, prices: Sequence[Price]) -> list[MarginWarning]:
    """Which of the prices are below a cost, as they are or discounted. They need not have been stored."""
    models, theirs = {price.model for price in prices}, {price.id for price in prices}
    costs = [one for one in await all_costs(tx) if one.model in models]
    found = await _comparisons(tx, await _served(tx, None), costs, Exchange(), prices)
    return _few([one for one in found if (one.list_price_id or one.price_id) in theirs])


async def warnings_for_discount(tx: Transaction, discount: Discount) -> list[MarginWarning]:
    """Which prices the discount, which is stored, puts below a cost."""
    served, costs = await _served(tx, discount.model), await all_costs(tx, discount.model)
    found = await _comparisons(tx, served, costs, Exchange(), discounts_of=discount.tenant_id)
    return [one for one in found if one.discount_percent == discount.percent]


async def with_cost_warnings(tx: Transaction, result: PriceImport) -> PriceImport:
    """An import's outcome, with a warning at each row whose price is below a cost."""
    rows = {one.price.id: one.row for one in result.prices}
    found = await warnings_for_prices(tx, [one.price for one in result.prices])
    problems = [RowProblem(rows[one.list_price_id or one.price_id or ""], None, one.message) for one in found]
    return replace(result, warnings=sorted([*result.warnings, *problems], key=lambda one: one.row))


def _few(found: Sequence[MarginWarning]) -> list[MarginWarning]:
    """Of each price and cost, those for the smallest discounts, since larger ones follow from them."""
    seen: Counter[object] = Counter()
    kept = []
    for one in sorted(found, key=lambda one: one.discount_percent or Amount()):
        seen[pair := (one.list_price_id or one.price_id, one.cost_id)] += 1
        if seen[pair] <= _MOST_FOR_A_PRICE:
            kept.append(one)
    return kept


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
    discounts_of: str | None = None,
) -> list[MarginWarning]:
    """Compares each cost with each price that is in force at the same time, from now on."""
    if not (costs := [one for one in costs if _is_served(served, one)]):
        return []
    prices = {price.id: price for price in (*await all_prices(tx), *proposed)}.values()
    book = PriceBook(prices, await all_discounts(tx, discounts_of))
    rows = await tx.connection.execute(select(tenants.c.id, tenants.c.name, tenants.c.currency))
    payers = {tenant_id: Payer(*payer) for tenant_id, *payer in rows}

    def compared() -> Iterator[MarginWarning]:
        for cost in costs:
            paid = paid_during(cost, prices, book, payers, tx.now)
            yield from comparisons(cost, paid, served[cost.model].offer, payers, exchange, tx.now)

    return await asyncio.to_thread(list, compared())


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
