"""What has changed since a draft was made. A draft is stored whole, and changes only when it is told to."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from saltgate.billing.accounts.audit import audit
from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.accounts.settings import BillingSettings, Party, get_settings
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import money_text
from saltgate.billing.core.errors import ConflictError
from saltgate.billing.core.fields import optional_label
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices import repository
from saltgate.billing.invoices.charges import tax_lines
from saltgate.billing.invoices.drafted_credit import update_drafted_credit
from saltgate.billing.invoices.funds import Funds
from saltgate.billing.invoices.schemas import DraftChange, Invoice, InvoiceSummary
from saltgate.billing.invoices.tables import invoices

_PARTY_LABELS = {"name": "name", "address": "address", "email": "email", "tax_id": "tax ID"}


class Drift(NamedTuple):
    """How a draft differs from today's books, in sentences.

    It can still be issued with its old `terms`, but not with a `balance` that is untrue. `paid_since` has
    come to the tenant's balance meanwhile, and pays the invoice once it is issued.
    """

    terms: list[str]
    balance: list[str]
    paid_since: Amount


class _Heading(Struct, frozen=True):
    """What the audit log keeps of a draft that changes."""

    seller: Party
    buyer: Party
    purchase_order: str | None
    note: str | None
    tax: Amount
    total: Amount
    amount_due: Amount


async def drift_of(tx: Transaction, draft: Invoice) -> Drift:
    tenant = await get_tenant(tx, draft.tenant_id)
    current = _with_terms(draft, tenant, await get_settings(tx))
    terms = [
        f"{label} has changed from {_quoted(was)} to {_quoted(now)}."
        for (label, was), (_, now) in zip(_terms(draft), _terms(current), strict=True)
        if was != now
    ]
    # With its own tax, so that a new rate is not taken for a change of the balance.
    paid = await _paid_from_funds(tx, draft, tenant)
    balance = list(_balance_changes(draft, paid))
    return Drift(terms, balance, Amount() if balance else draft.amount_due - paid.amount_due)


async def refresh_draft(tx: Transaction, invoice_id: str) -> Invoice:
    """Give a draft today's names, addresses, tax and balance. Its other lines stay."""
    draft = await _locked_draft(tx, invoice_id)
    tenant = await get_tenant(tx, draft.tenant_id)
    current = _with_terms(draft, tenant, await get_settings(tx))
    return await _revise(tx, draft, await _paid_from_funds(tx, current, tenant))


async def change_draft(tx: Transaction, invoice_id: str, change: DraftChange) -> Invoice:
    draft = await _locked_draft(tx, invoice_id)
    order = optional_label(change.purchase_order, "purchase_order")
    is_own = order != (await get_tenant(tx, draft.tenant_id)).purchase_order
    return await _revise(tx, draft, replace(draft, purchase_order=order, has_own_purchase_order=is_own))


def addressed(invoice: Invoice, tenant: Tenant, settings: BillingSettings) -> Invoice:
    buyer = Party(tenant.legal_name or tenant.name, tenant.address, tenant.email, tenant.tax_id)
    order = invoice.purchase_order if invoice.has_own_purchase_order else tenant.purchase_order
    return replace(invoice, seller=settings.seller, buyer=buyer, note=settings.note, purchase_order=order)


async def with_funds(
    tx: Transaction, invoice: Invoice, tenant: Tenant, others: Sequence[InvoiceSummary]
) -> Invoice:
    return (await Funds.read(tx, tenant.id, others)).applied_to(invoice, tenant, invoice.period_start)


async def _paid_from_funds(tx: Transaction, draft: Invoice, tenant: Tenant) -> Invoice:
    others = [one for one in await repository.billed_so_far(tx, tenant.id) if one.id != draft.id]
    return await with_funds(tx, draft, tenant, others)


def _with_terms(draft: Invoice, tenant: Tenant, settings: BillingSettings) -> Invoice:
    untaxed = [line for line in draft.lines if line.kind != "tax"]
    taxes = tax_lines(untaxed, tenant, settings)
    tax = Amount.sum(line.amount for line in taxes)
    taxed = replace(draft, lines=untaxed + taxes, tax=tax, total=draft.subtotal + tax)
    return addressed(taxed, tenant, settings)


async def _locked_draft(tx: Transaction, invoice_id: str) -> Invoice:
    invoice = await repository.get_invoice_locked(tx, invoice_id)
    if invoice.status != "draft":
        raise ConflictError(f"{invoice.number} is no draft, so it stays; void it and draft it again.")
    return invoice


async def _revise(tx: Transaction, draft: Invoice, revised: Invoice) -> Invoice:
    if revised == draft:
        return draft
    revised = replace(revised, revision=draft.revision + 1)
    if revised.waits_for == "charges" and "charges" not in revised.lacks:
        revised = replace(revised, waits_for=None)
    await tx.save(invoices, revised)
    if revised.waits_for != draft.waits_for:
        await update_drafted_credit(tx, draft.tenant_id)
    heading = _Heading(*(getattr(revised, name) for name in _Heading.__struct_fields__))
    await audit(tx, "invoice.update", draft.tenant_id, draft.id, heading, before=draft)
    return revised


def _terms(invoice: Invoice) -> Iterator[tuple[str, str | None]]:
    for role, party in (("seller", invoice.seller), ("buyer", invoice.buyer)):
        for name, label in _PARTY_LABELS.items():
            yield f"The {role}'s {label}", getattr(party, name)
    yield "The purchase order", invoice.purchase_order
    yield "The note", invoice.note
    taxes = (line for line in invoice.lines if line.kind == "tax")
    amount = money_text(invoice.tax, invoice.currency)
    yield "The tax", next((f"{line.description}, {amount}" for line in taxes), None)


def _balance_changes(draft: Invoice, paid: Invoice) -> Iterator[str]:
    if bool(draft.statement) != bool(paid.statement):
        yield f"The tenant has become {'prepaid' if paid.statement else 'postpaid'}."
    elif draft.statement != paid.statement:
        yield "The balances or movements of its statement have changed."
    carries_debt = draft.paid_from_balance < Amount()  # which may have been paid or asked for since
    if paid.amount_due > draft.amount_due or (carries_debt and paid.amount_due != draft.amount_due):
        was, now = (money_text(one.amount_due, draft.currency) for one in (draft, paid))
        yield f"The tenant's balance has changed, so {now} is due and not {was}."


def _quoted(text: str | None) -> str:
    if text is None:
        return "none"
    return "\N{LEFT DOUBLE QUOTATION MARK}" + text.replace("\n", ", ") + "\N{RIGHT DOUBLE QUOTATION MARK}"
