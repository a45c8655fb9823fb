"""The part of `reconcile` that concerns invoices."""

import re
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping

from sqlalchemy import BigInteger, func, select

from billing.amounts import Amount
from billing.currencies import rounded
from billing.invoices.issuing import moves_of
from billing.invoices.schemas import ISSUED, CreditNote, Invoice
from billing.invoices.tables import credit_notes, document_numbers, invoices
from billing.ledger.repository import entries_of_kinds
from billing.ledger.schemas import EntryKind
from billing.metering.rollups import REQUEST_METER
from billing.metering.tables import usage_rollups
from billing.prices.schemas import Price
from billing.promotions.schemas import Promotion
from billing.promotions.tables import promotion_draws, promotions
from billing.store.transaction import Transaction

_CHECKED_KINDS: tuple[EntryKind, ...] = (
    *("fee", "reservation", "included_credit", "discount", "minimum", "tax", "rounding"),
    *("credit_note", "credit_note_tax", "promotion", "promotion_expiry"),
)

_Tokens = Counter[tuple[str | None, ...]]  # by price, tier, class and TTL


async def invoice_differences(tx: Transaction, tenant_id: str, prices: Mapping[str, Price]) -> list[str]:
    live = await tx.all(invoices, Invoice, invoices.c.tenant_id == tenant_id, invoices.c.status != "void")
    claimed, drawn = await _claimed_tokens(tx, tenant_id), await _drawn(tx, tenant_id)
    differences = [
        f"{invoice.number or invoice.id}: {problem}"
        for invoice in live
        for problem in _problems(invoice, claimed.pop(invoice.id, Counter()), drawn[invoice.id], prices)
    ]
    differences += [f"{tenant_id}: usage is on {one}, which is void or missing" for one in claimed]
    return differences + [one async for one in _ledger_differences(tx, tenant_id, live)]


async def number_differences(tx: Transaction) -> list[str]:
    differences = []
    for series, last in await tx.connection.execute(select(document_numbers)):
        column = {"invoice": invoices, "credit_note": credit_notes}[series].c.number
        numbers = await tx.connection.scalars(select(column).where(column.is_not(None)))
        found = sorted(int(re.sub(r".*\D", "", number) or 0) for number in numbers)
        if found != list(range(1, last + 1)):
            first = min(set(found) ^ set(range(1, last + 1)), default=last)
            differences.append(f"{series} numbers should run from 1 to {last}, but break at {first}")
    return differences


def _problems(
    invoice: Invoice, claimed: _Tokens, drawn: Amount, prices: Mapping[str, Price]
) -> Iterator[str]:
    if (summed := Amount.sum(line.amount for line in invoice.lines)) != invoice.total:
        yield f"its total is {invoice.total}, but its lines come to {summed}"
    billed: _Tokens = Counter()
    cost = Amount()
    for line in invoice.lines:
        if line.price_id and line.token_class and line.quantity:
            billed[line.price_id, line.tier, line.token_class, line.ttl or ""] += line.quantity
            rate = prices[line.price_id].rates(line.tier or "default").rate(line.token_class, line.ttl or "")
            cost += (exact := rate.per_million(line.quantity))
            if line.amount != rounded(exact, invoice.currency):
                yield f"the line {line.description!r} is {line.amount}, but its tokens cost {exact}"
    for key in billed.keys() | claimed.keys():
        if billed[key] != claimed[key]:
            yield f"it bills {billed[key]} {key[2]} tokens at {key[0]}, but its rollups have {claimed[key]}"
    if cost != invoice.usage_cost:
        yield f"its usage cost is {invoice.usage_cost}, but its tokens cost {cost}"
    if drawn != invoice.promotion_used:
        yield f"it used {invoice.promotion_used} of promotional credit, but drew {drawn}"


async def _ledger_differences(tx: Transaction, tenant_id: str, live: Iterable[Invoice]) -> AsyncIterator[str]:
    expected: dict[EntryKind, Amount] = defaultdict(Amount)
    for move in (move for invoice in live if invoice.status in ISSUED for move in moves_of(invoice)):
        expected[move.kind] += move.change
    for note in await tx.all(credit_notes, CreditNote, credit_notes.c.tenant_id == tenant_id):
        expected["credit_note"] += note.subtotal
        expected["credit_note_tax"] += note.tax
    for promotion in await tx.all(promotions, Promotion, promotions.c.tenant_id == tenant_id):
        expected["promotion"] += promotion.amount
        expected["promotion_expiry"] -= promotion.expired or Amount()
    entries = await entries_of_kinds(tx, tenant_id, _CHECKED_KINDS)
    for kind in _CHECKED_KINDS:
        if (found := Amount.sum(entry.change for entry in entries if entry.kind == kind)) != expected[kind]:
            yield f"{tenant_id}: the ledger's {kind} entries come to {found}, not {expected[kind]}"


async def _claimed_tokens(tx: Transaction, tenant_id: str) -> dict[str, _Tokens]:
    columns = usage_rollups.c
    groups = [columns[name] for name in ("invoice_id", "price_id", "tier", "meter", "ttl")]
    theirs = columns.tenant_id == tenant_id, columns.invoice_id.is_not(None), columns.meter != REQUEST_METER
    query = select(*groups, func.sum(columns.quantity).cast(BigInteger)).where(*theirs).group_by(*groups)
    claimed: dict[str, _Tokens] = defaultdict(Counter)
    for invoice_id, *key, tokens in await tx.connection.execute(query):
        claimed[invoice_id][tuple(key)] = tokens
    return claimed


async def _drawn(tx: Transaction, tenant_id: str) -> dict[str, Amount]:
    drawn: dict[str, Amount] = defaultdict(Amount)
    theirs = select(promotion_draws).join(promotions).where(promotions.c.tenant_id == tenant_id)
    for draw in await tx.connection.execute(theirs):
        drawn[draw.invoice_id] += draw.amount
    return drawn
