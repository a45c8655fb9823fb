from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from saltgate.admin_ui.access import EVERYONE, OPERATORS
from saltgate.admin_ui.visit import Page, Visit, view
from saltgate.billing.accounts.repository import NamesById
from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.prices.book import PriceBook
from saltgate.billing.prices.offers import ModelOffer
from saltgate.billing.prices.repository import all_prices, book_for, list_prices
from saltgate.billing.prices.schemas import Price


class _Row(NamedTuple):
    """A price, and when it starts to be paid. For a tenant, that may be after the price's own start."""

    start: datetime
    price: Price


@view("/prices", EVERYONE)
async def show_prices(visit: Visit) -> Page:
    tenant = await visit.tenant(visit.tenant_filter) if visit.tenant_filter else None
    served, only = visit.models_for(tenant) if tenant else visit.gateway.models, visit.query.get("model")
    async with visit.read() as tx:
        names = await NamesById.read(tx, visit.own_tenant_id)
        if tenant:
            rows = list(_paid_by(tenant, served, await book_for(tx, tenant.id), tx.now))
        else:
            rows = list(_standing(await all_prices(tx), tx.now))
    models = sorted({*served, *(price.model for _, price in rows)}, key=str.casefold)
    rows = [
        _Row(start, visit.gateway.offers.get(price.model, ModelOffer()).part_of(price))
        for start, price in sorted(rows, key=lambda row: (row.price.model.casefold(), row.price.currency))
        if not only or price.model == only
    ]
    current = [price for start, price in rows if start <= tx.now]
    priced = {price.model for price in current}
    return visit.show(
        "prices.html",
        tenant=tenant,
        names=names,
        models=models,
        current=current,
        scheduled=sorted((row for row in rows if row.start > tx.now), key=lambda row: row.start),
        unpriced=[model for model in served if model not in priced and (not only or model == only)],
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


def _standing(prices: Sequence[Price], now: datetime) -> Iterator[_Row]:
    book = PriceBook(prices)
    for price in prices:
        if book.timeline_of(price).status(price, now) in ("current", "scheduled"):
            yield _Row(price.effective_from, price)


def _paid_by(tenant: Tenant, models: Sequence[str], book: PriceBook, now: datetime) -> Iterator[_Row]:
    for model in models:
        before = None
        for start, price in book.paid_from(model, tenant.currency, tenant.id, now).items():
            if price and price is not before:
                yield _Row(start, price)
            before = price
