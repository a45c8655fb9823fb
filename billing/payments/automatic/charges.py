"""When a charge is due, and what its outcome changes. A tenant has at most one under way."""

from typing import Literal

from msgspec.structs import replace

from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import rounded_down
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.outbox.messages import enqueue
from saltgate.billing.payments.automatic import repository
from saltgate.billing.payments.automatic.repository import ACTIVE, Arrangement, Charge, charges, lock, save
from saltgate.billing.payments.automatic.schemas import Cause
from saltgate.billing.payments.automatic.service import stop
from saltgate.billing.payments.credit import credit_top_up

_Step = Literal["charge", "go_on", "postpaid", "suspended", "cap_reached"]


async def start_due_charges(database: Database) -> None:
    """Look at every active arrangement without a lock, and lock only those that call for a change."""
    async with database.read() as tx:
        idle = [(tenant, one) for tenant, one in await repository.active(tx) if not one.charge_id]
        due = [
            tenant.id for tenant, one in idle if await _next_step(tx, tenant, one) not in (None, one.cause)
        ]
    for tenant_id in due:
        async with database.write() as tx:
            await _take_step(tx, tenant_id)


async def _take_step(tx: Transaction, tenant_id: str) -> None:
    tenant, arrangement = await lock(tx, tenant_id)
    if arrangement.charge_id or not (step := await _next_step(tx, tenant, arrangement)):
        return
    if step == "go_on":
        lowered = arrangement.lowered_threshold if _is_below_threshold(tenant, arrangement) else None
        await save(tx, arrangement, status="on", cause=None, lowered_threshold=lowered)
    elif step == "charge":
        terms, card_id, customer_id = (
            arrangement.terms,
            arrangement.payment_method_id,
            arrangement.customer_id,
        )
        assert terms
        assert card_id
        assert customer_id
        charge_id, month = new_id("chg", tx.now), await _month(tx)
        await tx.add(
            charges,
            Charge(charge_id, tenant_id, "pending", terms.amount, month, card_id, customer_id, tx.now),
        )
        await save(tx, arrangement, status="on", cause=None, charge_id=charge_id)
        await enqueue(tx, "stripe_auto_top_up", tenant_id, tenant_id)
    else:
        await stop(tx, tenant_id, step)


async def _next_step(tx: Transaction, tenant: Tenant, arrangement: Arrangement) -> _Step | None:
    if arrangement.status not in ACTIVE or not (terms := arrangement.terms):
        return None
    if tenant.billing != "prepaid":
        return "postpaid"
    if tenant.suspended_at:
        return "suspended"
    if _left(tenant) < (arrangement.lowered_threshold or terms.threshold):
        charged = await repository.charged_in(tx, tenant.id, await _month(tx))
        return "charge" if charged + terms.amount <= terms.monthly_cap else "cap_reached"
    has_recovered = arrangement.lowered_threshold and not _is_below_threshold(tenant, arrangement)
    return "go_on" if has_recovered or arrangement.status == "paused" else None


async def approve(tx: Transaction, charge: Charge, payment_intent_id: str) -> bool:
    """Whether this PaymentIntent may be confirmed now. If so it is the charge's, and no other can be."""
    tenant, arrangement = await lock(tx, charge.tenant_id)
    if not (
        arrangement.charge_id == charge.id
        and arrangement.payment_method_id == charge.payment_method_id
        and arrangement.terms
        and arrangement.terms.amount == charge.amount
        and await _next_step(tx, tenant, arrangement) == "charge"
    ):
        return False
    bound = charges.c.payment_intent_id
    is_free = charges.c.id == charge.id, bound.is_(None) | (bound == payment_intent_id)
    return await tx.update(charges, *is_free, payment_intent_id=payment_intent_id, month=await _month(tx)) > 0


async def end_unpaid(
    tx: Transaction, charge: Charge, payment_intent_id: str | None, cause: Cause | None, detail: str | None
) -> None:
    """End a charge whose PaymentIntent cannot be paid any more. With a `cause` it failed, which stops all."""
    _, arrangement = await lock(tx, charge.tenant_id)
    bound = charges.c.payment_intent_id
    is_its = charges.c.id == charge.id, bound.is_(None) | (bound == payment_intent_id)
    status = "failed" if cause else "cancelled"
    if arrangement.charge_id == charge.id and await tx.update(charges, *is_its, status=status):
        await save(tx, arrangement, charge_id=None)
        if cause and arrangement.payment_method_id == charge.payment_method_id:
            await stop(tx, charge.tenant_id, cause, detail)


async def end_paid(tx: Transaction, paid: Charge) -> None:
    """Credit a charge as Stripe has it, once, even if the database is a backup that never knew of it."""
    assert paid.payment_intent_id
    if not await credit_top_up(tx, paid.tenant_id, paid.amount, paid.payment_intent_id):
        return
    tenant, arrangement = await lock(tx, paid.tenant_id)
    known = await repository.find_charge(tx, paid.id)
    await tx.put(charges, replace(paid, month=known.month) if known and known.payment_intent_id else paid)
    # If this was too little, charging again at once would go on up to the cap. So half must be spent first.
    is_low = _is_below_threshold(tenant, arrangement)
    await save(
        tx,
        arrangement,
        charge_id=None if arrangement.charge_id == paid.id else arrangement.charge_id,
        lowered_threshold=rounded_down(_left(tenant).fraction / 2, 12) if is_low else None,
    )
    if is_low and not rounded_down(_left(tenant), 2):
        await stop(tx, tenant.id, "not_enough")


def _left(tenant: Tenant) -> Amount:
    return tenant.left_to_spend or Amount()


def _is_below_threshold(tenant: Tenant, arrangement: Arrangement) -> bool:
    return arrangement.terms is not None and _left(tenant) < arrangement.terms.threshold


async def _month(tx: Transaction) -> str:
    return (await get_calendar(tx)).month_of(tx.now).name
