from collections.abc import Iterable, Sequence
from datetime import datetime

from sqlalchemy import Table, or_, select

from saltgate.billing.accounts.repository import of_tenant
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.store.installation import next_revision
from saltgate.billing.core.store.transaction import (
    Page,
    PageRequest,
    Transaction,
    matching,
    skip_existing,
    values_of,
)
from saltgate.billing.prices.book import PriceBook
from saltgate.billing.prices.discounted import discounted
from saltgate.billing.prices.schemas import Discount, Price
from saltgate.billing.prices.tables import discounts, prices

_WAS_SET = prices.c.list_price_id.is_(None)  # by somebody, and not worked out from a discount
_IDS_AT_ONCE = 1000


async def add_price(tx: Transaction, price: Price) -> None:
    await tx.add(prices, price, revision=await next_revision(tx))


async def add_discount(tx: Transaction, discount: Discount) -> None:
    await tx.add(discounts, discount, revision=await next_revision(tx))


async def store_discounted(tx: Transaction, listed: Iterable[Price], percents: Sequence[Amount]) -> None:
    """Stores each of the list prices less each percentage, unless it is there already."""
    made = (discounted(price, percent) for price in listed for percent in percents if percent)
    if rows := [values_of(price) | {"revision": 0} for price in made]:
        await tx.connection.execute(tx.upsert(prices, skip_existing), rows)


async def percents_off(tx: Transaction, model: str) -> list[Amount]:
    """Those of all discounts on the model. A worker may have yet to learn that one is over."""
    on_it = or_(discounts.c.model == model, discounts.c.model.is_(None))
    return list(await tx.connection.scalars(select(discounts.c.percent).where(on_it).distinct()))


async def get_price(tx: Transaction, price_id: str) -> Price:
    return await tx.get(prices, Price, price_id)


async def get_discount(tx: Transaction, discount_id: str) -> Discount:
    return await tx.get(discounts, Discount, discount_id)


async def get_prices(tx: Transaction, price_ids: Iterable[str]) -> dict[str, Price]:
    ids, found = list(set(price_ids)), []
    for first in range(0, len(ids), _IDS_AT_ONCE):
        found += await tx.all(prices, Price, prices.c.id.in_(ids[first : first + _IDS_AT_ONCE]))
    return {price.id: price for price in found}


async def list_prices(
    tx: Transaction, page: PageRequest, *, model: str | None = None, tenant_id: str | None = None
) -> Page[Price]:
    theirs = await of_tenant(tx, prices, tenant_id)
    return await tx.page(prices, Price, page, _WAS_SET, *matching(prices, model=model), *theirs)


async def list_discounts(
    tx: Transaction, page: PageRequest, *, tenant_id: str | None = None
) -> Page[Discount]:
    return await tx.page(discounts, Discount, page, *await of_tenant(tx, discounts, tenant_id))


async def all_prices(tx: Transaction) -> list[Price]:
    """The list prices and tenants' own."""
    return await tx.all(prices, Price, _WAS_SET)


async def all_discounts(tx: Transaction, tenant_id: str | None = None) -> list[Discount]:
    return await tx.all(discounts, Discount, *matching(discounts, tenant_id=tenant_id))


async def whole_book(tx: Transaction) -> PriceBook:
    return PriceBook(await all_prices(tx), await all_discounts(tx))


async def prices_for(tx: Transaction, tenant_id: str | None, model: str | None = None) -> list[Price]:
    """The list prices, and the tenant's own if one is named."""
    whose = or_(prices.c.tenant_id.is_(None), prices.c.tenant_id == tenant_id)
    return await tx.all(prices, Price, _WAS_SET, whose, *matching(prices, model=model))


async def book_for(tx: Transaction, tenant_id: str | None, model: str | None = None) -> PriceBook:
    """All that decides what one tenant pays, or without a tenant the list prices."""
    return PriceBook(await prices_for(tx, tenant_id, model), await all_discounts(tx, tenant_id or ""))


async def was_ever_priced(tx: Transaction, model: str) -> bool:
    return bool(await tx.all(prices, Price, _WAS_SET, prices.c.model == model, limit=1))


async def has_real_prices(tx: Transaction) -> bool:
    """Whether an operator has ever set a price."""
    return bool(await tx.all(prices, Price, _WAS_SET, ~prices.c.starter, limit=1))


async def mark_withdrawn(tx: Transaction, table: Table, row_id: str) -> None:
    await tx.update(table, table.c.id == row_id, withdrawn_at=tx.now, revision=await next_revision(tx))


async def set_end(tx: Transaction, table: Table, row_id: str, until: datetime | None) -> None:
    await tx.update(table, table.c.id == row_id, effective_until=until, revision=await next_revision(tx))


async def prices_changed_since(tx: Transaction, revision: int) -> list[Price]:
    return await tx.all(prices, Price, _WAS_SET, prices.c.revision > revision)


async def discounts_changed_since(tx: Transaction, revision: int) -> list[Discount]:
    return await tx.all(discounts, Discount, discounts.c.revision > revision)
