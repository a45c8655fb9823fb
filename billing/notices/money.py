"""What a tenant is told of invoices, credit notes and payments."""

from datetime import tzinfo

from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import money_text
from saltgate.billing.invoices.documents.content import invoice_content
from saltgate.billing.invoices.schemas import CreditNote, Invoice
from saltgate.billing.ledger.payments import Payment
from saltgate.billing.mail.schemas import Button, Letter


def invoice_letter(invoice: Invoice) -> Letter:
    owed = "" if invoice.amount_remaining else " Nothing is left to pay."
    subject = _name(invoice) + (f" from {invoice.seller.name}" if invoice.seller.name else "")
    return _about(invoice, subject, f"{_name(invoice)} for {invoice.buyer.name} is attached.{owed}")


def overdue_letter(invoice: Invoice, tenant: Tenant, *, suspends: bool) -> Letter:
    if not suspends:
        return _about(invoice, f"{_name(invoice)} is overdue", "Please pay it now. A copy is attached.")
    text = f"{_name(invoice)} is overdue, so requests are refused until it is paid. A copy is attached."
    return _about(invoice, f"{tenant.name} is suspended", text)


def void_letter(invoice: Invoice) -> Letter:
    text = (
        "Do not pay it. What was paid for it is back in the balance, and what it billed goes on the next one."
    )
    return Letter(f"{_name(invoice)} is void", [text], _to(invoice), document_id=invoice.id)


def credit_note_letter(note: CreditNote, invoice: Invoice) -> Letter:
    does = "cancels an earlier one for" if note.reverses_id else "is for"
    return Letter(
        f"Credit note {note.number}",
        [f"The attached credit note {does} {invoice.number}."],
        _to(invoice),
        [("Total", money_text(note.total, note.currency)), ("Reason", note.reason)],
        document_id=note.id,
    )


def payment_letter(payment: Payment, tenant: Tenant, zone: tzinfo) -> Letter | None:
    """A receipt, or word that money went back. Write-offs and disputes have none."""
    if payment.kind in ("write_off", "dispute"):
        return None
    has_come = payment.amount > Amount()
    amount = money_text(payment.amount if has_come else -payment.amount, payment.currency)
    if payment.kind == "refund":
        subject = f"A refund of {amount} has failed" if has_come else f"Refund of {amount}"
    else:
        subject = f"Receipt for {amount}" if has_come else f"A {payment.noun} of {amount} is reversed"
    facts = {
        "Date": f"{payment.created_at.astimezone(zone):%Y-%m-%d}",
        "For": payment.invoice_number,
        "Reference": payment.reference,
    }
    return Letter(
        subject,
        [f"{amount} has been {'added to' if has_come else 'taken from'} the balance of {tenant.name}."],
        Button("See the payment", f"/payments/{payment.id}"),
        [(label, value) for label, value in facts.items() if value],
    )


def _about(invoice: Invoice, subject: str, text: str) -> Letter:
    facts = [one for one in invoice_content(invoice).facts if one[0] in ("Period", "Due", "Purchase order")]
    facts.append(("Total", money_text(invoice.total, invoice.currency)))
    if invoice.amount_remaining:
        facts.append(("To pay", money_text(invoice.amount_remaining, invoice.currency)))
    return Letter(subject, [text], _to(invoice), facts, invoice.note or "", invoice.id)


def _name(invoice: Invoice) -> str:
    return invoice_content(invoice).name


def _to(invoice: Invoice) -> Button:
    return Button(f"Open {invoice.number}", f"/invoices/{invoice.id}")
