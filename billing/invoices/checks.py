"""The part of `reconcile` that concerns invoices."""

import re
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import get_args

from sqlalchemy import select

from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import rounded
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices.accrual_checks import accrual_differences
from saltgate.billing.invoices.issuing import ledger_entries_of
from saltgate.billing.invoices.numbering import numbers_on_file
from saltgate.billing.invoices.schemas import ISSUED, CreditNote, Invoice
from saltgate.billing.invoices.tables import credit_notes, document_numbers, invoices
from saltgate.billing.ledger.payments import PaymentKind, payments_of
from saltgate.billing.ledger.promotions import Promotion, promotion_draws, promotions
from saltgate.billing.ledger.schemas import INVOICED_KINDS, EntryKind
from saltgate.billing.ledger.service import entries_of_kinds
from saltgate.billing.metering.repository import IS_PRICED, sum_rollups
from saltgate.billing.metering.tables import usage_rollups
from saltgate.billing.prices.meters import METERS
from saltgate.billing.prices.schemas import Price

_CHECKED_KINDS: tuple[EntryKind, ...] = (
    *(*INVOICED_KINDS, "rounding", "drafted_credit"),
    *("credit_note", "credit_note_tax", "promotion", "promotion_expiry"),
    *get_args(PaymentKind),
)

_Quantities = Counter[tuple[str, ...]]  # by price, tier, meter and TTL


async def invoice_differences(tx: Transaction, tenant: Tenant, prices: Mapping[str, Price]) -> list[str]:
    tenant_id = tenant.id
    live = await tx.all(invoices, Invoice, invoices.c.tenant_id == tenant_id, invoices.c.status != "void")
    claimed, drawn = await _claimed_quantities(tx, tenant_id), await _drawn(tx, tenant_id)
    differences = [
        f"{invoice.number or invoice.id}: {problem}"
        for invoice in live
        for problem in _problems(invoice, claimed.pop(invoice.id, Counter()), drawn[invoice.id], prices)
    ]
    differences += [f"{tenant_id}: usage is on {one}, which is void or missing" for one in claimed]
    differences += [one async for one in accrual_differences(tx, tenant_id, live)]
    return differences + [one async for one in _ledger_differences(tx, tenant, live)]


async def number_differences(tx: Transaction) -> list[str]:
    differences = []
    for series, last in await tx.connection.execute(select(document_numbers)):
        column = {"invoice": invoices, "credit_note": credit_notes}[series].c.number
        numbers = await tx.connection.scalars(select(column).where(column.is_not(None)))
        found = sorted(int(re.sub(r".*\D", "", number) or 0) for number in numbers)
        if found != (expected := await numbers_on_file(tx, series)):
            first = min(set(found) ^ set(expected), default=last)
            differences.append(f"{series} numbers should run from 1 to {last}, but break at {first}")
    return differences


def _problems(
    invoice: Invoice, claimed: _Quantities, drawn: Amount, prices: Mapping[str, Price]
) -> Iterator[str]:
    if (summed := Amount.sum(line.amount for line in invoice.lines)) != invoice.total:
        yield f"its total is {invoice.total}, but its lines come to {summed}"
    settled = Amount.sum(one.amount for one in invoice.settlements)
    if invoice.number and invoice.total - settled != invoice.amount_remaining:
        yield f"{invoice.amount_remaining} of it remains, but {settled} of its {invoice.total} is settled"
    billed: _Quantities = Counter()
    cost = Amount()
    for line in invoice.lines:
        if line.price_id and line.tier and line.meter and line.quantity:
            billed[line.price_id, line.tier, line.meter, line.ttl or ""] += line.quantity
            exact = prices[line.price_id].rates(line.tier).charge(line.meter, line.quantity, line.ttl or "")
            cost += exact
            if line.amount != rounded(exact, invoice.currency):
                unit = METERS[line.meter].unit
                yield f"the line {line.description!r} is {line.amount}, but its {unit} cost {exact}"
    for key in billed.keys() | claimed.keys():
        if billed[key] != claimed[key]:
            price_id, _, meter, _ = key
            counted = f"{billed[key]} {meter} {METERS[meter].unit}"
            yield f"it bills {counted} at {price_id}, but its rollups have {claimed[key]}"
    if cost != invoice.usage_cost:
        yield f"its usage cost is {invoice.usage_cost}, but its tokens cost {cost}"
    if drawn != invoice.promotion_used:
        yield f"it used {invoice.promotion_used} of promotional credit, but drew {drawn}"


async def _ledger_differences(tx: Transaction, tenant: Tenant, live: Sequence[Invoice]) -> AsyncIterator[str]:
    tenant_id, issued = tenant.id, [invoice for invoice in live if invoice.status in ISSUED]
    expected: dict[EntryKind, Amount] = defaultdict(Amount)
    for move in (move for invoice in issued for move in ledger_entries_of(invoice)):
        expected[move.kind] += move.change
    expected["drafted_credit"] = Amount.sum(invoice.drafted_credit for invoice in live)
    for note in await tx.all(credit_notes, CreditNote, credit_notes.c.tenant_id == tenant_id):
        expected["credit_note"] += note.subtotal
        expected["credit_note_tax"] += note.tax
    for promotion in await tx.all(promotions, Promotion, promotions.c.tenant_id == tenant_id):
        expected["promotion"] += promotion.amount
        expected["promotion_expiry"] -= promotion.expired or Amount()
    for payment in await payments_of(tx, tenant_id):
        expected[payment.kind] += payment.amount
    entries = await entries_of_kinds(tx, tenant_id, _CHECKED_KINDS)
    for kind in _CHECKED_KINDS:
        if (found := Amount.sum(entry.change for entry in entries if entry.kind == kind)) != expected[kind]:
            yield f"{tenant_id}: the ledger's {kind} entries come to {found}, not {expected[kind]}"
    promotional = expected["promotion"] + expected["promotion_expiry"]
    covered = Amount.sum(one.paid_usage for one in issued) + promotional + expected["drafted_credit"]
    if tenant.tax_covered != covered:
        yield f"{tenant_id}: its tax_covered is {tenant.tax_covered}, not {covered}"


async def _claimed_quantities(tx: Transaction, tenant_id: str) -> dict[str, _Quantities]:
    """The sums of the rollups that each invoice has claimed, by the invoice's id."""
    theirs = usage_rollups.c.tenant_id == tenant_id, usage_rollups.c.invoice_id.is_not(None), IS_PRICED
    claimed: dict[str, _Quantities] = defaultdict(Counter)
    for _, *key, quantity, invoice_id in await sum_rollups(tx, *theirs, by=["invoice_id"], as_one=tx.now):
        claimed[invoice_id][tuple(key)] = quantity
    return claimed


async def _drawn(tx: Transaction, tenant_id: str) -> dict[str, Amount]:
    drawn: dict[str, Amount] = defaultdict(Amount)
    theirs = select(promotion_draws).join(promotions).where(promotions.c.tenant_id == tenant_id)
    for draw in await tx.connection.execute(theirs):
        drawn[draw.invoice_id] += draw.amount
    return drawn
