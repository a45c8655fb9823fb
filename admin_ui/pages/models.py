"""The models, with their members as the servers last saw them."""

from collections import defaultdict

from saltgate.admin_ui.access import OPERATORS
from saltgate.admin_ui.visit import Page, Visit, view
from saltgate.billing.core.errors import NotFoundError
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.models import reports
from saltgate.billing.models.repository import all_models, definitions, get_stored
from saltgate.billing.models.schemas import Model
from saltgate.billing.prices.book import PriceBook
from saltgate.billing.prices.repository import all_discounts, all_prices
from saltgate.billing.prices.schemas import Price


@view("/models", OPERATORS)
async def list_models(visit: Visit) -> Page:
    async with visit.read() as tx:
        page = await reports.list_models(tx, visit.page_request)
        return visit.show("models.html", page=page, prices=await _prices_in_force(tx))


@view("/models/{model_id}", OPERATORS)
async def show_model(visit: Visit, model_id: str) -> Page:
    async with visit.read() as tx:
        model = await model_with_id(tx, model_id)
        others = (await definitions(tx)).values()
        return visit.show(
            "model.html",
            model=model,
            loaded=(await get_stored(tx, model.name)).loaded,
            prices=(await _prices_in_force(tx))[model.name],
            discounted=await _discounted_count(tx, model.name),
            fallback_of=[one.name for one in others if model.name in one.fallbacks],
            successor_of=[one.name for one in others if model.name == one.successor],
        )


async def model_with_id(tx: Transaction, model_id: str) -> Model:
    """Paths have a model's id, since its name may have slashes."""
    for one in (await all_models(tx)).values():
        if one.id == model_id:
            return await reports.get_model(tx, one.name)
    raise NotFoundError("There is no such model.")


async def _discounted_count(tx: Transaction, model: str) -> int:
    book = PriceBook(discounts=await all_discounts(tx))
    discounts = (book.discount(tenant_id, model, tx.now) for tenant_id in book.discounted_tenants)
    return sum(bool(one and one.percent) for one in discounts)


async def _prices_in_force(tx: Transaction) -> defaultdict[str, list[Price]]:
    """The list prices and tenants' own, by model."""
    prices, by_model = await all_prices(tx), defaultdict(list)
    book = PriceBook(prices)
    for price in prices:
        if price is book.latest(price.model, price.currency, price.tenant_id, tx.now):
            by_model[price.model].append(price)
    return by_model
