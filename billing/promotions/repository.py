from collections import defaultdict
from collections.abc import Iterable

from sqlalchemy import select

from billing.amounts import Amount
from billing.promotions.schemas import Draw, Promotion
from billing.promotions.tables import promotion_draws, promotions
from billing.store.transaction import Transaction


async def undrawn_promotions(tx: Transaction, tenant_id: str) -> dict[Promotion, Amount]:
    """All of the tenant's, newest first, each with what has neither expired nor gone to an invoice."""
    theirs = promotions.c.tenant_id == tenant_id
    by_id = {one.id: one for one in await tx.all(promotions, Promotion, theirs)}
    undrawn = {one: one.amount - (one.expired or Amount()) for one in by_id.values()}
    if undrawn:
        draws = select(promotion_draws).where(promotion_draws.c.promotion_id.in_(by_id))
        for draw in await tx.connection.execute(draws):
            undrawn[by_id[draw.promotion_id]] -= draw.amount
    return undrawn


async def add_draws(tx: Transaction, invoice_id: str, draws: Iterable[Draw]) -> None:
    sums: dict[str, Amount] = defaultdict(Amount)
    for draw in draws:
        sums[draw.promotion_id] += draw.amount
    if rows := [{"promotion_id": one, "invoice_id": invoice_id, "amount": sums[one]} for one in sums]:
        await tx.connection.execute(promotion_draws.insert(), rows)


async def delete_draws(tx: Transaction, tenant_id: str, invoice_id: str) -> None:
    theirs = promotion_draws.c.promotion_id.in_(select(promotions.c.id).filter_by(tenant_id=tenant_id))
    await tx.connection.execute(promotion_draws.delete().where(theirs).filter_by(invoice_id=invoice_id))


async def tenants_with_promotions_to_expire(tx: Transaction) -> list[str]:
    due = promotions.c.expired.is_(None), promotions.c.expires_at <= tx.now
    return list(await tx.connection.scalars(select(promotions.c.tenant_id).where(*due).distinct()))
