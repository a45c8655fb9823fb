from collections.abc import Iterable

from saltgate.billing.accounts.repository import of_tenant
from saltgate.billing.core.store.installation import next_revision
from saltgate.billing.core.store.transaction import Page, PageRequest, Transaction, matching
from saltgate.billing.prices.schemas import Price
from saltgate.billing.prices.tables import prices


async def add_price(tx: Transaction, price: Price) -> None:
    await tx.add(prices, price, revision=await next_revision(tx))


async def get_price(tx: Transaction, price_id: str) -> Price:
    return await tx.get(prices, Price, price_id)


async def get_prices(tx: Transaction, price_ids: Iterable[str]) -> dict[str, Price]:
    return {price_id: await get_price(tx, price_id) for price_id in set(price_ids)}


async def list_prices(
    tx: Transaction, page: PageRequest, *, model: str | None = None, tenant_id: str | None = None
) -> Page[Price]:
    theirs = await of_tenant(tx, prices, tenant_id)
    return await tx.page(prices, Price, page, *matching(prices, model=model), *theirs)


async def all_prices(tx: Transaction) -> list[Price]:
    return await tx.all(prices, Price)


async def was_ever_priced(tx: Transaction, model: str) -> bool:
    return bool(await tx.all(prices, Price, prices.c.model == model, limit=1))


async def has_real_prices(tx: Transaction) -> bool:
    """Whether an operator has ever set a price."""
    return bool(await tx.all(prices, Price, ~prices.c.starter, limit=1))


async def mark_withdrawn(tx: Transaction, price_id: str) -> None:
    standing = prices.update().where(prices.c.id == price_id, prices.c.withdrawn_at.is_(None))
    await tx.connection.execute(standing.values(withdrawn_at=tx.now, revision=await next_revision(tx)))


async def prices_changed_since(tx: Transaction, revision: int) -> list[Price]:
    return await tx.all(prices, Price, prices.c.revision > revision)
