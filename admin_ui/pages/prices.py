from collections.abc import Sequence

from admin_ui.access import EVERYONE, OPERATORS
from admin_ui.views import view
from admin_ui.visit import Page, Visit
from billing.accounts.names import Names
from billing.prices.book import PriceBook
from billing.prices.repository import all_prices, list_prices


@view("/prices", EVERYONE)
async def show_prices(visit: Visit) -> Page:
    async with visit.read() as tx:
        prices, names = await all_prices(tx), await Names.read(tx, visit.own_tenant_id)
    book = PriceBook(prices)
    standing = [price for price in prices if not price.withdrawn_at]
    standing.sort(key=lambda price: (price.model.casefold(), price.currency, price.effective_from))
    if visit.tenant_filter:
        tenant = await visit.tenant(visit.tenant_filter)
        models: Sequence[str] = visit.models_for(tenant)
        standing = [
            price
            for price in standing
            if price.model in models
            and price is book.in_force(price.model, tenant, max(tx.now, price.effective_from))
        ]
    else:
        tenant, models = None, visit.gateway.models
        standing = [
            price
            for price in standing
            if price
            is book.latest(price.model, price.currency, price.tenant_id, max(tx.now, price.effective_from))
        ]
    current = [price for price in standing if price.effective_from <= tx.now]
    return visit.show(
        "prices.html",
        tenant=tenant,
        names=names,
        current=current,
        scheduled=sorted(
            (one for one in standing if one.effective_from > tx.now), key=lambda one: one.effective_from
        ),
        unpriced=[model for model in models if all(price.model != model for price in current)],
    )


@view("/prices/history", OPERATORS)
async def show_history(visit: Visit) -> Page:
    async with visit.read() as tx:
        page = await list_prices(
            tx, visit.page_request, model=visit.query.get("model") or None, tenant_id=visit.tenant_filter
        )
        prices, names = await all_prices(tx), await Names.read(tx, None)
    models = sorted({price.model for price in prices})
    return visit.show("price_history.html", page=page, names=names, book=PriceBook(prices), models=models)
