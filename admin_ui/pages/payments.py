"""Payments and credit notes."""

from typing import Any

from saltgate.admin_ui.access import OPERATOR_BILLING
from saltgate.admin_ui.forms.fields import Field, Money
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.forms.shared import new_reference, reference_field
from saltgate.admin_ui.visit import Page, Visit, form_view
from saltgate.billing.invoices import repository, settling
from saltgate.billing.invoices.schemas import Invoice, NewCreditNote, NewPayment


@form_view("/invoices/{invoice_id}/pay", OPERATOR_BILLING)
async def record_payment(visit: Visit, invoice_id: str) -> Page:
    invoice = await _invoice(visit, invoice_id)
    form = _form(
        invoice,
        f"Record a payment of {invoice.number}",
        [
            Money("amount", "Amount", required=True, unit=invoice.currency),
            reference_field("Such as the transfer's."),
        ],
        submit="Record payment",
        intro="For money that came another way than through Stripe.",
        initial={"amount": invoice.amount_remaining, **new_reference()},
    )
    return await visit.save(
        form, lambda tx: settling.pay_invoice(tx, invoice.id, form.new(NewPayment)), "Payment recorded."
    )


@form_view("/invoices/{invoice_id}/credit", OPERATOR_BILLING)
async def issue_credit_note(visit: Visit, invoice_id: str) -> Page:
    invoice = await _invoice(visit, invoice_id)
    form = _form(
        invoice,
        f"Credit note for {invoice.number}",
        [
            Field("reason", "Reason", "It is printed on the note.", required=True, is_wide=True),
            Money("amount", "Amount", "With tax. Empty is all that is left.", unit=invoice.currency),
            reference_field("For your own records."),
        ],
        submit="Issue credit note",
        intro="It cannot be undone. It lowers what remains to be paid, and any rest goes on the balance.",
        initial=new_reference(),
    )
    return await visit.save(
        form,
        lambda tx: settling.create_credit_note(tx, invoice.id, form.new(NewCreditNote)),
        "Credit note issued.",
    )


async def _invoice(visit: Visit, invoice_id: str) -> Invoice:
    async with visit.read() as tx:
        return await repository.get_invoice(tx, invoice_id)


def _form(invoice: Invoice, *arguments: Any, **options: Any) -> Form:
    return Form(*arguments, back=f"/invoices/{invoice.id}", **options)
