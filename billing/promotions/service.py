"""Recording usage knows nothing of promotions: which of it they paid for follows from the rollups."""

from collections.abc import Iterator, Mapping
from datetime import datetime

from msgspec.structs import asdict, replace

from billing.accounts.repository import get_tenant, get_tenant_locked, lock_tenants
from billing.amounts import Amount
from billing.audit.repository import audit
from billing.errors import ConflictError, InvalidInputError
from billing.fields import checked_label, checked_positive, checked_time
from billing.ids import new_id
from billing.ledger.books import lock_books
from billing.ledger.schemas import Move
from billing.ledger.service import post
from billing.metering.rollups import round_down, round_up
from billing.metering.uninvoiced import Uninvoiced, costs_by_quarter
from billing.promotions.repository import undrawn_promotions
from billing.promotions.schemas import Draw, NewPromotion, Promotion, PromotionBalance
from billing.promotions.tables import promotions
from billing.store.transaction import Transaction, matching


async def add_promotion(tx: Transaction, tenant_id: str, new: NewPromotion) -> Promotion:
    reference = checked_label(new.reference, "reference")
    expires_at = round_up(checked_time(new.expires_at, "expires_at"))
    checked_positive(new.amount, "amount")
    await get_tenant_locked(tx, tenant_id)
    same = matching(promotions, tenant_id=tenant_id, reference=reference)
    for earlier in await tx.all(promotions, Promotion, *same):
        if (earlier.amount, earlier.expires_at) != (new.amount, expires_at):
            raise ConflictError(
                f"This reference was already used for {earlier.amount} until {earlier.expires_at:%FT%RZ}.",
                param="reference",
            )
        return earlier
    if new.expires_at <= tx.now:
        raise InvalidInputError("'expires_at' must be in the future.", param="expires_at")
    promotion = Promotion(
        new_id("promo", tx.now), tenant_id, new.amount, reference, round_down(tx.now), expires_at, None
    )
    await tx.add(promotions, promotion)
    await post(tx, tenant_id, Move("promotion", new.amount, reference))
    await audit(tx, "promotion.add", tenant_id, promotion.id, new)
    return promotion


def draws_for(costs: Mapping[datetime, Amount], undrawn: Mapping[Promotion, Amount]) -> Iterator[Draw]:
    """Each quarter's cost comes out of the promotions of that time: first the one that expires first."""
    left = {
        one: undrawn[one] for one in sorted(undrawn, key=lambda one: (one.expires_at, one.id)) if undrawn[one]
    }
    for start, cost in costs.items():
        for promotion in left:
            if promotion.starts_at <= start < promotion.expires_at and (amount := min(cost, left[promotion])):
                left[promotion] -= amount
                cost -= amount
                yield Draw(promotion.id, start, amount)


async def list_promotions(tx: Transaction, tenant_id: str) -> list[PromotionBalance]:
    await get_tenant(tx, tenant_id)
    remaining = await _remaining(tx, tenant_id)
    return [PromotionBalance(**asdict(one), remaining=left) for one, left in remaining.items()]


async def expire_promotions(tx: Transaction, tenant_id: str) -> None:
    """Take back what is left of those whose time is up."""
    await lock_books(tx, tenant_id)
    await lock_tenants(tx, [tenant_id])
    for promotion, left in (await _remaining(tx, tenant_id)).items():
        if promotion.expires_at <= tx.now and (left or promotion.expired is None):
            await tx.save(promotions, replace(promotion, expired=(promotion.expired or Amount()) + left))
            reference = None if promotion.expired else promotion.reference
            await post(tx, tenant_id, Move("promotion_expiry", -left, reference))


async def _remaining(tx: Transaction, tenant_id: str) -> dict[Promotion, Amount]:
    undrawn = await undrawn_promotions(tx, tenant_id)
    by_id = {one.id: one for one in undrawn}
    if any(undrawn.values()):
        for draw in list(draws_for(costs_by_quarter(await Uninvoiced(tenant_id).read(tx)), undrawn)):
            undrawn[by_id[draw.promotion_id]] -= draw.amount
    return undrawn
