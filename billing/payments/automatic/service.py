"""Turning automatic top-up on and off, stopping it, and keeping its card."""

from msgspec import Struct

from saltgate.billing.accounts.audit import audit
from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.core.fields import checked_positive, optional_label
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.outbox.alerts import raise_alert
from saltgate.billing.outbox.messages import enqueue
from saltgate.billing.payments.automatic import repository
from saltgate.billing.payments.automatic.repository import ACTIVE, Arrangement, arrangements, lock, save
from saltgate.billing.payments.automatic.schemas import EXPLANATIONS, AutoTopUp, Cause, Status, Terms
from saltgate.billing.payments.checks import check_top_up

_PAUSES: tuple[Cause, ...] = ("cap_reached", "suspended")


class Stop(Struct, frozen=True, forbid_unknown_fields=True):
    """The tenant is told the `reason`."""

    reason: str | None = None


class _Stopped(Struct, frozen=True):
    reason: str | None


async def get_auto_top_up(tx: Transaction, tenant_id: str) -> AutoTopUp:
    tenant, arrangement = await get_tenant(tx, tenant_id), await repository.arrangement_of(tx, tenant_id)
    month = (await get_calendar(tx)).month_of(tx.now).name
    return AutoTopUp(
        tenant_id=tenant_id,
        status=arrangement.status,
        cause=arrangement.cause,
        explanation=_explanation(arrangement),
        terms=arrangement.terms,
        card=arrangement.card,
        currency=tenant.currency,
        month=month,
        charged_this_month=await repository.charged_in(tx, tenant_id, month),
        is_charging=arrangement.charge_id is not None,
    )


async def turn_on(tx: Transaction, tenant_id: str, terms: Terms) -> AutoTopUp:
    """Turn it on, change it or resume it. The same terms again change nothing, unless it has stopped."""
    tenant, before = await lock(tx, tenant_id)
    check_top_up(tenant, terms.amount)
    checked_positive(terms.threshold, "threshold")
    if terms.monthly_cap < terms.amount:
        raise InvalidInputError.of("monthly_cap", "must be at least 'amount', or no top-up would fit.")
    if not before.card:
        raise ConflictError("Automatic top-up needs a saved card. Save one first.")
    if before.terms != terms or before.status not in ACTIVE:
        await save(tx, before, status="on", cause=None, detail=None, terms=terms, lowered_threshold=None)
        replaced = before.terms if before.status in ACTIVE else None
        await audit(tx, "auto_top_up.set", tenant_id, tenant_id, terms, before=replaced)
    return await get_auto_top_up(tx, tenant_id)


async def turn_off(tx: Transaction, tenant_id: str) -> AutoTopUp:
    _, before = await lock(tx, tenant_id)
    if before.status != "off":
        await save(tx, before, status="off", cause=None, detail=None)
        await audit(tx, "auto_top_up.turn_off", tenant_id, tenant_id, before=before.terms)
    return await get_auto_top_up(tx, tenant_id)


async def stop_by_operator(tx: Transaction, tenant_id: str, new: Stop) -> AutoTopUp:
    await stop(tx, tenant_id, "operator", optional_label(new.reason, "reason"))
    return await get_auto_top_up(tx, tenant_id)


async def stop(tx: Transaction, tenant_id: str, cause: Cause, detail: str | None = None) -> None:
    """Stop or pause it if it is active, and say so to the tenant, once."""
    tenant, before = await lock(tx, tenant_id)
    if before.status not in ACTIVE or before.cause == cause:
        return
    status: Status = "paused" if cause in _PAUSES else "stopped"
    explanation = _explanation(await save(tx, before, status=status, cause=cause, detail=detail))
    if status == "stopped":
        await audit(tx, "auto_top_up.stop", tenant_id, tenant_id, _Stopped(explanation))
    if cause != "suspended":
        occasion = new_id("stop", tx.now)
        await raise_alert(tx, "top_up.stopped", occasion, tenant, cause=cause, explanation=explanation)


async def remove_card(tx: Transaction, tenant_id: str) -> AutoTopUp:
    """Forget the card, have Stripe forget it too, and let no page that is still open save another."""
    await stop(tx, tenant_id, "card_removed")
    _, before = await lock(tx, tenant_id)
    serial = before.last_serial + 1
    await save(
        tx,
        before,
        card=None,
        payment_method_id=None,
        customer_id=None,
        card_serial=serial,
        last_serial=serial,
    )
    if before.payment_method_id:
        await enqueue(tx, "stripe_card", before.payment_method_id, tenant_id)
        await audit(tx, "card.remove", tenant_id, tenant_id)
    return await get_auto_top_up(tx, tenant_id)


async def erase_card(tx: Transaction, tenant_id: str) -> None:
    if (await repository.arrangement_of(tx, tenant_id)).last_serial:
        await turn_off(tx, tenant_id)
        await remove_card(tx, tenant_id)


async def stop_all_after_restore(tx: Transaction) -> None:
    """Stop all, as tenants may have withdrawn consent since the backup, and look for the charges it lacks."""
    for arrangement in await tx.all(arrangements, Arrangement):
        await stop(tx, arrangement.id, "restored")
        if arrangement.card or arrangement.terms:
            await enqueue(tx, "stripe_auto_top_up", arrangement.id, arrangement.id)


def _explanation(arrangement: Arrangement) -> str | None:
    if not arrangement.cause:
        return None
    return EXPLANATIONS[arrangement.cause] + (f" Reason: {arrangement.detail}" if arrangement.detail else "")
