"""Each tenant's arrangement for automatic top-up, and the charges made under it."""

from datetime import datetime
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Column, ForeignKey, Index, func, select

from saltgate.billing.accounts.repository import get_tenant_locked
from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.accounts.tables import tenant_table_of, tenants
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.store.columns import table_of
from saltgate.billing.core.store.transaction import Transaction, matching
from saltgate.billing.payments.automatic.schemas import Card, Cause, Status, Terms

ACTIVE: tuple[Status, ...] = ("on", "paused")


class Arrangement(Struct, frozen=True):
    """What a tenant has agreed to, and how that stands. `id` is the tenant's.

    Each page for saving a card, and each removal, takes the next serial number. Only a page with a higher one
    than `card_serial` can replace the card, so a late webhook brings no old card back.
    """

    id: str
    status: Status = "off"
    cause: Cause | None = None
    detail: str | None = None  # Stripe's or the operator's words on the cause
    terms: Terms | None = None
    lowered_threshold: Amount | None = None  # after a top-up that did not reach the threshold
    charge_id: str | None = None  # the one that is under way
    card: Card | None = None
    payment_method_id: str | None = None
    customer_id: str | None = None
    card_serial: int = 0
    last_serial: int = 0


class Charge(Struct, frozen=True):
    """One try at charging a card. Only its `payment_intent_id`, which is set once, is ever confirmed."""

    id: str
    tenant_id: str
    status: Literal["pending", "succeeded", "failed", "cancelled"]
    amount: Amount
    month: str  # whose cap it counts against
    payment_method_id: str
    customer_id: str
    created_at: datetime
    payment_intent_id: str | None = None


arrangements = table_of(
    "auto_top_ups",
    Arrangement,
    Column("id", ForeignKey(tenants.c.id), primary_key=True),
    Index(None, "payment_method_id"),  # whose card a webhook is about
)
charges = tenant_table_of("auto_top_up_charges", Charge, noun="charge")


async def arrangement_of(tx: Transaction, tenant_id: str) -> Arrangement:
    return await tx.first(arrangements, Arrangement, arrangements.c.id == tenant_id) or Arrangement(tenant_id)


async def lock(tx: Transaction, tenant_id: str) -> tuple[Tenant, Arrangement]:
    return await get_tenant_locked(tx, tenant_id), await arrangement_of(tx, tenant_id)


async def save(tx: Transaction, arrangement: Arrangement, **changes: object) -> Arrangement:
    await tx.put(arrangements, changed := replace(arrangement, **changes))
    return changed


async def active(tx: Transaction) -> list[tuple[Tenant, Arrangement]]:
    is_active = arrangements.c.status.in_(ACTIVE)
    if not (found := {one.id: one for one in await tx.all(arrangements, Arrangement, is_active)}):
        return []
    owners = await tx.all(tenants, Tenant, tenants.c.id.in_(select(arrangements.c.id).where(is_active)))
    return [(tenant, found[tenant.id]) for tenant in owners if tenant.id in found]


async def holders_of(tx: Transaction, payment_method_id: str) -> list[Arrangement]:
    return await tx.all(arrangements, Arrangement, arrangements.c.payment_method_id == payment_method_id)


async def find_charge(tx: Transaction, charge_id: str | None) -> Charge | None:
    return await tx.first(charges, Charge, charges.c.id == charge_id)


async def charged_in(tx: Transaction, tenant_id: str, month: str) -> Amount:
    """What was charged in a billing month. A refund does not lower it."""
    paid = matching(charges, tenant_id=tenant_id, month=month, status="succeeded")
    return Amount.sum(await tx.connection.scalars(select(charges.c.amount).where(*paid)))


async def last_charged_at(tx: Transaction, tenant_id: str) -> datetime | None:
    paid = matching(charges, tenant_id=tenant_id, status="succeeded")
    latest: datetime | None = await tx.scalar_one(select(func.max(charges.c.created_at)).where(*paid))
    return latest
