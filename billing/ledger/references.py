"""References, by which a request that is sent again is told from a new one."""

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import money_text
from saltgate.billing.core.errors import ConflictError
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.ledger.payments import Payment, PaymentKind, payments_of

REPEATED = "repeated"  # the kind of warning which says that nothing was entered


def report_repeat(tx: Transaction, used_for: str, *, is_same: bool) -> None:
    """Say what a reference was used for: in a warning if the same is asked again, and else in an error."""
    message = f"This reference was already used for {used_for}. Nothing new was entered."
    if not is_same:
        raise ConflictError(message, param="reference")
    tx.warn(REPEATED, message)


async def repeated_payment(
    tx: Transaction,
    tenant_id: str,
    kind: PaymentKind,
    reference: str,
    amount: Amount | None,
    invoice_id: str | None = None,
) -> Payment | None:
    """The payment that a request repeats. Other uses of its reference only raise a warning.

    One transfer may pay several invoices, and a reversal frees a reference for the right amount.
    """
    same = [one for one in await payments_of(tx, tenant_id, reference=reference) if not one.reverses_id]
    for one in same:
        if one.stands and (one.kind, one.invoice_id) == (kind, invoice_id):
            report_repeat(tx, described(one), is_same=amount in (None, one.amount))
            return one
    for one in same:
        if one.stands:
            tx.warn("reference_used", f"This reference was also used for {described(one)}.")
            break
        if (one.amount, one.invoice_id) == (amount, invoice_id):
            tx.warn("reversed_before", f"This enters again what was reversed: {described(one)}.")
            break
    return None


def described(payment: Payment) -> str:
    invoice = f" for {payment.invoice_number}" if payment.invoice_number else ""
    amount = money_text(payment.amount, payment.currency)
    return f"a {payment.noun} of {amount}{invoice}, entered at {payment.created_at:%F %R} UTC"
