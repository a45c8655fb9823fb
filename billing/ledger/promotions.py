"""Promotions: free credit, which pays for requests admitted in its time before anything else does."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from itertools import chain, count
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Column, ForeignKey, Index, Table, Text, UniqueConstraint, select

from saltgate.billing.accounts.audit import audit
from saltgate.billing.accounts.repository import add_tax_covered, get_tenant_locked, mark_tenant_changed
from saltgate.billing.accounts.tables import tenants
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.clock import round_down, round_up
from saltgate.billing.core.currencies import money_text
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.fields import Instant, Label, checked_label, checked_positive, checked_time
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.columns import AmountColumn, metadata, table_of
from saltgate.billing.core.store.transaction import Transaction, matching
from saltgate.billing.ledger.references import report_repeat
from saltgate.billing.ledger.schemas import NewEntry
from saltgate.billing.ledger.service import post, unused_reference


class NewPromotion(Struct, frozen=True, forbid_unknown_fields=True):
    """Credit to give, once for each `reference`. `expires_at` rounds up to 15 minutes."""

    amount: Amount
    reference: Label
    expires_at: Instant


class Promotion(Struct, frozen=True):
    """Credit for requests admitted from `starts_at` until `expires_at`. `expired` is what they left.

    One that was reversed pays for nothing more, and `expired` has what was taken back.
    """

    id: str
    tenant_id: str
    amount: Amount
    reference: str
    starts_at: datetime
    expires_at: datetime
    expired: Amount | None
    reversed_at: datetime | None


class PromotionDraw(NamedTuple):
    """What a promotion pays of the usage in the quarter of an hour from `start`."""

    promotion: Promotion
    start: datetime
    amount: Amount


promotions = table_of(
    "promotions",
    Promotion,
    Column("tenant_id", ForeignKey(tenants.c.id), nullable=False),
    UniqueConstraint("tenant_id", "reference"),  # one tenant's
    Index(None, "expired", "expires_at"),  # those that are due to expire
    noun="promotion",
)

# What each draft or invoice took.
promotion_draws = Table(
    "promotion_draws",
    metadata,
    Column("promotion_id", ForeignKey(promotions.c.id), primary_key=True),
    Column("invoice_id", Text, primary_key=True),
    Column("amount", AmountColumn, nullable=False),
)


async def get_promotion(tx: Transaction, promotion_id: str) -> Promotion:
    return await tx.get(promotions, Promotion, promotion_id)


async def undrawn_promotions(tx: Transaction, tenant_id: str) -> dict[Promotion, Amount]:
    """The tenant's promotions, newest first, each with what has neither expired nor gone to an invoice."""
    theirs = promotions.c.tenant_id == tenant_id
    by_id = {one.id: one for one in await tx.all(promotions, Promotion, theirs)}
    undrawn = {one: one.amount - (one.expired or Amount()) for one in by_id.values()}
    if undrawn:
        draws = select(promotion_draws).where(promotion_draws.c.promotion_id.in_(by_id))
        for draw in await tx.connection.execute(draws):
            undrawn[by_id[draw.promotion_id]] -= draw.amount
    return undrawn


async def add_draws(tx: Transaction, invoice_id: str, draws: Iterable[PromotionDraw]) -> None:
    sums: dict[str, Amount] = defaultdict(Amount)
    for draw in draws:
        sums[draw.promotion.id] += draw.amount
    if rows := [{"promotion_id": one, "invoice_id": invoice_id, "amount": sums[one]} for one in sums]:
        await tx.connection.execute(promotion_draws.insert(), rows)


async def delete_draws(tx: Transaction, tenant_id: str, invoice_id: str) -> None:
    theirs = promotion_draws.c.promotion_id.in_(select(promotions.c.id).filter_by(tenant_id=tenant_id))
    await tx.connection.execute(promotion_draws.delete().where(theirs).filter_by(invoice_id=invoice_id))


async def tenants_with_promotions_to_expire(tx: Transaction) -> list[str]:
    due = promotions.c.expired.is_(None), promotions.c.expires_at <= tx.now
    return list(await tx.connection.scalars(select(promotions.c.tenant_id).where(*due).distinct()))


async def unused_promotion_reference(tx: Transaction, tenant_id: str, wanted: str) -> str:
    taken = set(await tx.connection.scalars(select(promotions.c.reference).filter_by(tenant_id=tenant_id)))
    numbered = (f"{wanted} ({number})" for number in count(2))
    return next(one for one in chain([wanted], numbered) if one not in taken)


async def add_promotion(tx: Transaction, tenant_id: str, new: NewPromotion) -> Promotion:
    reference = checked_label(new.reference, "reference")
    expires_at = round_up(checked_time(new.expires_at, "expires_at"))
    checked_positive(new.amount, "amount")
    tenant = await get_tenant_locked(tx, tenant_id)
    same = matching(promotions, tenant_id=tenant_id, reference=reference)
    if earlier := await tx.first(promotions, Promotion, *same):
        terms = f"{money_text(earlier.amount, tenant.currency)} until {earlier.expires_at:%F %R} UTC"
        is_same = (earlier.amount, earlier.expires_at) == (new.amount, expires_at)
        report_repeat(tx, f"a promotion of {terms}", is_same=is_same)
        return earlier
    if new.expires_at <= tx.now:
        raise InvalidInputError.of("expires_at", "must be in the future.")
    promotion = Promotion(
        new_id("promo", tx.now), tenant_id, new.amount, reference, round_down(tx.now), expires_at, None, None
    )
    await tx.add(promotions, promotion)
    await _post_change(tx, tenant_id, NewEntry("promotion", new.amount, reference))
    await audit(tx, "promotion.add", tenant_id, promotion.id, new)
    return promotion


def draws_for(
    costs: Mapping[datetime, Amount], undrawn: Mapping[Promotion, Amount]
) -> Iterator[PromotionDraw]:
    """Pay each quarter of an hour's cost from the promotions of that time, the first to expire first."""
    in_order = sorted(undrawn, key=lambda one: (one.expires_at, one.id))
    left = {one: undrawn[one] for one in in_order if undrawn[one] and not one.reversed_at}
    for start, cost in costs.items():
        for promotion in left:
            if promotion.starts_at <= start < promotion.expires_at and (amount := min(cost, left[promotion])):
                left[promotion] -= amount
                cost -= amount
                yield PromotionDraw(promotion, start, amount)


async def pay_from_expired(tx: Transaction, tenant_id: str, admitted_at: datetime, cost: Amount) -> None:
    """For a request that outlasted promotions, give back as much of what expired as it cost.

    The caller has locked the tenant, and has just charged the request.
    """
    theirs = await tx.all(promotions, Promotion, promotions.c.tenant_id == tenant_id)
    for draw in draws_for({admitted_at: cost}, {one: one.expired for one in theirs if one.expired}):
        await expire(tx, draw.promotion, -draw.amount)


async def expire(tx: Transaction, promotion: Promotion, amount: Amount) -> None:
    """Take back `amount` of a promotion. A negative one returns some of what has expired."""
    await tx.save(promotions, replace(promotion, expired=(promotion.expired or Amount()) + amount))
    reference = None if promotion.expired and not promotion.reversed_at else promotion.reference
    await _post_change(tx, promotion.tenant_id, NewEntry("promotion_expiry", -amount, reference))


async def _post_change(tx: Transaction, tenant_id: str, entry: NewEntry) -> None:
    """After a change to a promotion, bring the ledger and the tenant's own row up to date."""
    reference = entry.reference and await unused_reference(tx, tenant_id, entry.kind, entry.reference)
    await post(tx, tenant_id, entry._replace(reference=reference))
    await add_tax_covered(tx, tenant_id, entry.change)
    standing = promotions.c.tenant_id == tenant_id, promotions.c.reversed_at.is_(None)
    theirs = await tx.all(promotions, Promotion, *standing)
    await mark_tenant_changed(
        tx,
        tenant_id,
        promotion_ends_at=min((one.expires_at for one in theirs if one.expired is None), default=None),
        promotion_lapsed_at=max((one.expires_at for one in theirs if one.expired), default=None),
    )
