"""Payments and credit notes: listing, entering and reversing them."""

from typing import cast, get_args

from saltgate.admin_ui.access import EVERYONE, OPERATOR_BILLING
from saltgate.admin_ui.formats import exact_text
from saltgate.admin_ui.forms.fields import Field, Money
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.forms.shared import new_reference, reference_field
from saltgate.admin_ui.pages.money_forms import Deed, reversal_form, save_money
from saltgate.admin_ui.visit import Page, Visit, form_view, view
from saltgate.billing.accounts.repository import NamesById, get_tenant
from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.invoices import credit_notes, repository, reversing, settling
from saltgate.billing.invoices.schemas import Invoice, NewCreditNote, NewPayment
from saltgate.billing.invoices.settlements import paid_by
from saltgate.billing.ledger import payments
from saltgate.billing.ledger.payments import PaymentFilter, PaymentKind, PaymentMethod
from saltgate.billing.ledger.schemas import NewReversal


@view("/payments", EVERYONE)
async def list_payments(visit: Visit) -> Page:
    async with visit.read() as tx:
        which = await PaymentFilter(
            visit.tenant_filter,
            cast(PaymentKind | None, visit.chosen("kind", get_args(PaymentKind))),
            cast(PaymentMethod | None, visit.chosen("method", get_args(PaymentMethod))),
        ).in_month(tx, month := visit.query.get("month"))
        months = {*await payments.payment_months(tx, which.tenant_id), *filter(None, [month])}
        return visit.show(
            "payments.html",
            page=await payments.list_payments(tx, visit.page_request, which),
            totals=await payments.payment_totals(tx, which),
            months=sorted(months, reverse=True),
            names=await NamesById.read(tx, visit.own_tenant_id),
        )


@view("/payments/{payment_id}", EVERYONE)
async def show_payment(visit: Visit, payment_id: str) -> Page:
    async with visit.read() as tx:
        payment = await payments.get_payment(tx, payment_id, tenant_id=visit.own_tenant_id)
        reversals = await payments.payments_of(tx, payment.tenant_id, reverses_id=payment.id)
        return visit.show(
            "payment.html",
            payment=payment,
            reversal=next(iter(reversals), None),
            paid=await paid_by(tx, payment.tenant_id, payment.id),
            names=await NamesById.read(tx, payment.tenant_id),
        )


@form_view("/payments/{payment_id}/reverse", OPERATOR_BILLING)
async def reverse_payment(visit: Visit, payment_id: str) -> Page:
    async with visit.read() as tx:
        payment = await payments.get_payment(tx, payment_id)
        tenant = await get_tenant(tx, payment.tenant_id)
    what = f"the {payment.noun} of {exact_text(payment.amount, payment.currency)}"
    form = reversal_form(
        tenant,
        what,
        f"/payments/{payment.id}",
        "This sends no money back. What it paid is owed again, and its reference is free again.",
    )
    return await save_money(
        visit,
        form,
        tenant,
        lambda tx: reversing.reverse_payment(tx, payment.id, form.new(NewReversal)),
        lambda _: Deed("reverses", "Reversed", what),
    )


@form_view("/invoices/{invoice_id}/pay", OPERATOR_BILLING)
async def record_payment(visit: Visit, invoice_id: str) -> Page:
    invoice, tenant = await _invoice_and_tenant(visit, invoice_id)
    form = Form(
        f"Record a payment of {invoice.number}: {tenant.name}",
        [
            Money("amount", "Amount", required=True, unit=invoice.currency),
            reference_field("Such as the transfer's."),
        ],
        submit="Record payment",
        back=f"/invoices/{invoice.id}",
        intro="For money that came another way than through Stripe.",
        initial={"amount": invoice.amount_remaining, **new_reference()},
    )
    return await save_money(
        visit,
        form,
        tenant,
        lambda tx: settling.pay_invoice(tx, invoice.id, form.new(NewPayment)),
        lambda _: Deed(
            "records", "Recorded", f"a payment of {exact_text(form.values['amount'], invoice.currency)}"
        ),
    )


@form_view("/invoices/{invoice_id}/credit", OPERATOR_BILLING)
async def issue_credit_note(visit: Visit, invoice_id: str) -> Page:
    invoice, tenant = await _invoice_and_tenant(visit, invoice_id)
    form = Form(
        f"Credit note for {invoice.number}: {tenant.name}",
        [
            Field("reason", "Reason", "It is printed on the note.", required=True, is_wide=True),
            Money(
                "amount", "Amount", "With tax. Empty is all that is not yet credited.", unit=invoice.currency
            ),
            reference_field("For your own records."),
        ],
        submit="Issue credit note",
        back=f"/invoices/{invoice.id}",
        intro="It lowers what remains to be paid, and any rest goes on the balance.",
        initial=new_reference(),
    )
    return await save_money(
        visit,
        form,
        tenant,
        lambda tx: credit_notes.create_credit_note(tx, invoice.id, form.new(NewCreditNote)),
        lambda note: Deed(
            "issues", "Issued", f"{note.number}, a credit note of {exact_text(note.total, note.currency)},"
        ),
    )


@form_view("/credit-notes/{credit_note_id}/reverse", OPERATOR_BILLING)
async def reverse_credit_note(visit: Visit, credit_note_id: str) -> Page:
    async with visit.read() as tx:
        note = await repository.get_credit_note(tx, credit_note_id)
        tenant = await get_tenant(tx, note.tenant_id)
    what = f"{note.number} of {exact_text(note.total, note.currency)}"
    form = reversal_form(
        tenant,
        what,
        f"/invoices/{note.invoice_id}",
        "A new numbered note cancels it and its tax. What it settled is owed again.",
    )
    return await save_money(
        visit,
        form,
        tenant,
        lambda tx: credit_notes.reverse_credit_note(tx, note.id, form.new(NewReversal)),
        lambda reversal: Deed("issues", "Issued", f"{reversal.number}, which reverses {what},"),
    )


async def _invoice_and_tenant(visit: Visit, invoice_id: str) -> tuple[Invoice, Tenant]:
    async with visit.read() as tx:
        invoice = await repository.get_invoice(tx, invoice_id)
        return invoice, await get_tenant(tx, invoice.tenant_id)
