"""Correcting a mistaken payment, credit, write-off or promotion, by a new entry that gives the reason."""

from msgspec.structs import replace

from saltgate.billing.accounts.audit import audit
from saltgate.billing.accounts.repository import get_tenant_locked
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import money_text
from saltgate.billing.core.errors import ConflictError
from saltgate.billing.core.fields import checked_label
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices.periods import lock_invoicing
from saltgate.billing.invoices.settlements import take_back
from saltgate.billing.ledger.payments import Payment, enter_reversal, get_payment, payments_of
from saltgate.billing.ledger.promotions import (
    Promotion,
    expire,
    get_promotion,
    undrawn_promotions,
    unused_promotion_reference,
)
from saltgate.billing.ledger.schemas import NewReversal, Reversed


async def reverse_payment(tx: Transaction, payment_id: str, new: NewReversal) -> Payment:
    """Enter the opposite of a payment, credit or write-off, and reopen what it had paid."""
    reason, tenant_id = checked_label(new.reason, "reason"), (await get_payment(tx, payment_id)).tenant_id
    await lock_invoicing(tx, tenant_id)
    await get_tenant_locked(tx, tenant_id)
    await _check_reversible(tx, payment := await get_payment(tx, payment_id))
    reversal = await enter_reversal(tx, payment, reason)
    await take_back(tx, tenant_id, payment.id)
    name = " ".join(filter(None, [payment.noun.capitalize(), payment.invoice_number, payment.reference]))
    details = Reversed(payment.amount, payment.reference, reason)
    await audit(tx, "payment.reverse", tenant_id, payment.id, details, name=name)
    return reversal


async def _check_reversible(tx: Transaction, payment: Payment) -> None:
    if payment.method == "stripe":
        raise ConflictError(
            f"This {payment.noun} came through Stripe. Refund a payment there, and it is entered by itself."
        )
    if payment.reversed_at:
        raise ConflictError(f"This {payment.noun} was already reversed, at {payment.reversed_at:%F %R} UTC.")
    if payment.reverses_id:
        raise ConflictError(f"This is itself a reversal. Enter the {payment.noun} again instead.")
    if payment.kind == "write_off":
        left = Amount.sum(one.amount for one in await payments_of(tx, payment.tenant_id, kind="write_off"))
        if not Amount() < payment.amount <= left:
            raise ConflictError(
                "A credit note has taken the place of this write-off. Reverse the note first."
            )


async def reverse_promotion(tx: Transaction, promotion_id: str, new: NewReversal) -> Promotion:
    """Take back all of a promotion that no draft or invoice has taken. It then pays for no usage."""
    reason, tenant_id = checked_label(new.reason, "reason"), (await get_promotion(tx, promotion_id)).tenant_id
    await lock_invoicing(tx, tenant_id)
    tenant, promotion = await get_tenant_locked(tx, tenant_id), await get_promotion(tx, promotion_id)
    if promotion.reversed_at:
        raise ConflictError(f"This promotion was already reversed, at {promotion.reversed_at:%F %R} UTC.")
    undrawn = (await undrawn_promotions(tx, tenant_id))[promotion]
    if invoiced := promotion.amount - undrawn - (promotion.expired or Amount()):
        tx.warn(
            "promotion_invoiced",
            f"{money_text(invoiced, tenant.currency)} of it is on drafts or invoices, and stays there. "
            "To bill that too, discard or void them. A draft with nothing to pay is billed anew when it "
            "joins the next month.",
        )
    # Renamed, so that the right promotion can have its reference.
    reference = await unused_promotion_reference(tx, tenant_id, f"{promotion.reference} reversed")
    await expire(tx, replace(promotion, reference=reference, reversed_at=tx.now), undrawn)
    details = Reversed(undrawn, promotion.reference, reason)
    await audit(tx, "promotion.reverse", tenant_id, promotion.id, details, name=promotion.reference)
    return await get_promotion(tx, promotion_id)
