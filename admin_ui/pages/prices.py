from saltgate.admin_ui.access import EVERYONE, OPERATORS
from saltgate.admin_ui.visit import Page, Visit, view
from saltgate.billing.accounts.repository import NamesById
from saltgate.billing.prices.book import PriceBook
from saltgate.billing.prices.offers import ModelOffer
from saltgate.billing.prices.repository import all_prices, list_prices
from saltgate.billing.prices.schemas import Price


@view("/prices", EVERYONE)
async def show_prices(visit: Visit) -> Page:
    async with visit.read() as tx:
        prices, names = await all_prices(tx), await NamesById.read(tx, visit.own_tenant_id)
    book = PriceBook(prices)
    tenant = await visit.tenant(visit.tenant_filter) if visit.tenant_filter else None
    models = visit.models_for(tenant) if tenant else visit.gateway.models

    def applies(price: Price) -> bool:
        """Whether it is in force now, or will be when it starts."""
        moment = max(tx.now, price.effective_from)
        if tenant:
            return price.model in models and price is book.in_force(price.model, tenant, moment)
        return price is book.latest(price.model, price.currency, price.tenant_id, moment)

    standing = sorted(
        filter(applies, prices), key=lambda one: (one.model.casefold(), one.currency, one.effective_from)
    )
    standing = [visit.gateway.offers.get(price.model, ModelOffer()).part_of(price) for price in standing]
    current = [price for price in standing if price.effective_from <= tx.now]
    to_come = (one for one in standing if one.effective_from > tx.now)
    return visit.show(
        "prices.html",
        tenant=tenant,
        names=names,
        current=current,
        scheduled=sorted(to_come, key=lambda one: one.effective_from),
        unpriced=[model for model in models if all(price.model != model for price in current)],
    )


@view("/prices/history", OPERATORS)
async def show_history(visit: Visit) -> Page:
    async with visit.read() as tx:
        page = await list_prices(
            tx, visit.page_request, model=visit.query.get("model") or None, tenant_id=visit.tenant_filter
        )
        prices, names = await all_prices(tx), await NamesById.read(tx, None)
    models = sorted({price.model for price in prices})
    return visit.show("price_history.html", page=page, names=names, book=PriceBook(prices), models=models)
