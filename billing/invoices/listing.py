"""One filter for the list of invoices, its totals and its export, so that the three agree."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from msgspec import Struct, field
from sqlalchemy import ColumnElement, Table, func, select

from saltgate.billing.accounts.repository import of_tenant
from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.fields import checked_currency
from saltgate.billing.core.months import Month, check_month_filter
from saltgate.billing.core.store.columns import SumAmounts
from saltgate.billing.core.store.transaction import Page, PageRequest, Transaction, matching
from saltgate.billing.invoices.repository import is_overdue
from saltgate.billing.invoices.schemas import ISSUED, CreditNote, Invoice, StatusFilter
from saltgate.billing.invoices.tables import credit_notes, invoices

MonthOf = Literal["issued", "period", "voided"]
Conditions = list[ColumnElement[bool]]


@dataclass(frozen=True)
class InvoiceFilter:
    """Which invoices, and which credit notes with them. Without `drafts`, no status shows a draft.

    `month` is that in which an invoice was issued, its period ends, or it was voided, as `by` says. A credit
    note has its own date of issue, and goes with its invoice in all else.
    """

    tenant_id: str | None = None
    status: StatusFilter | None = None
    month: str | None = None
    by: MonthOf = "issued"
    currency: str | None = None
    drafts: bool = True

    def __post_init__(self) -> None:
        check_month_filter(self.month)

    async def of_invoices(self, tx: Transaction) -> Conditions:
        where = await self._shared(tx)
        if self.by == "issued" and (month := await self._month(tx)):
            where += _within(invoices.c.finalized_at, month)
        return where

    async def of_credit_notes(self, tx: Transaction) -> Conditions:
        credited = select(invoices.c.id).where(*await self._shared(tx))
        where: Conditions = [credit_notes.c.invoice_id.in_(credited)]
        if self.by == "issued" and (month := await self._month(tx)):
            where += _within(credit_notes.c.created_at, month)
        return where

    async def _shared(self, tx: Transaction) -> Conditions:
        currency = checked_currency(self.currency) if self.currency else None
        where = await of_tenant(tx, invoices, self.tenant_id) + matching(invoices, currency=currency)
        if self.status == "issued" or not self.drafts:
            where.append(invoices.c.status != "draft")
        if self.status not in (None, "issued"):
            where.append(is_overdue(tx.now) if self.status == "overdue" else invoices.c.status == self.status)
        if self.by == "period" and (month := await self._month(tx)):
            where += [invoices.c.period_end > month.start, invoices.c.period_end <= month.end]
        if self.by == "voided" and (month := await self._month(tx)):
            where += _within(invoices.c.voided_at, month)
        return where

    async def _month(self, tx: Transaction) -> Month | None:
        return (await get_calendar(tx)).month_named(self.month) if self.month else None


ALL_INVOICES = InvoiceFilter()


class Sums(Struct):
    """How many documents there are, and their sums."""

    count: int = 0
    subtotal: Amount = field(default_factory=Amount)
    tax: Amount = field(default_factory=Amount)
    total: Amount = field(default_factory=Amount)

    def add(self, count: int, subtotal: Amount, tax: Amount) -> None:
        self.count += count
        self.subtotal += subtotal
        self.tax += tax
        self.total += subtotal + tax


class InvoiceTotals(Struct):
    """The sums in one currency. `net` is `invoices` less `credit_notes`, and has no `drafts` or `void` ones.

    `unpaid` is what remains of `invoices` today.
    """

    currency: str
    invoices: Sums = field(default_factory=Sums)
    drafts: Sums = field(default_factory=Sums)
    void: Sums = field(default_factory=Sums)
    credit_notes: Sums = field(default_factory=Sums)
    net: Sums = field(default_factory=Sums)
    unpaid: Amount = field(default_factory=Amount)


async def list_invoices(tx: Transaction, page: PageRequest, wanted: InvoiceFilter) -> Page[Invoice]:
    return await tx.page(invoices, Invoice, page, *await wanted.of_invoices(tx))


async def list_credit_notes(tx: Transaction, page: PageRequest, wanted: InvoiceFilter) -> Page[CreditNote]:
    return await tx.page(credit_notes, CreditNote, page, *await wanted.of_credit_notes(tx))


async def invoice_totals(tx: Transaction, wanted: InvoiceFilter) -> list[InvoiceTotals]:
    """The totals of all that matches, in order of currency."""
    totals: dict[str, InvoiceTotals] = {}

    def totals_in(currency: str) -> InvoiceTotals:
        return totals.get(currency) or totals.setdefault(currency, InvoiceTotals(currency))

    groups = invoices.c.currency, invoices.c.status
    query = select(*groups, SumAmounts(invoices.c.amount_remaining), *_sums(invoices)).group_by(*groups)
    rows = await tx.connection.execute(query.where(*await wanted.of_invoices(tx)))
    for currency, status, remaining, count, subtotal, tax in rows:
        own = totals_in(currency)
        {"draft": own.drafts, "void": own.void}.get(status, own.invoices).add(count, subtotal, tax)
        if status in ISSUED:
            own.net.add(count, subtotal, tax)
            own.unpaid += remaining
    query = select(credit_notes.c.currency, *_sums(credit_notes)).group_by(credit_notes.c.currency)
    rows = await tx.connection.execute(query.where(*await wanted.of_credit_notes(tx)))
    for currency, count, subtotal, tax in rows:
        totals_in(currency).credit_notes.add(count, subtotal, tax)
        totals_in(currency).net.add(count, -subtotal, -tax)
    return [totals[currency] for currency in sorted(totals)]


async def months_and_currencies(tx: Transaction, tenant_id: str | None) -> tuple[set[str], set[str]]:
    """What there is to filter by: the months since the first period began, and the currencies."""
    query = select(invoices.c.currency, func.min(invoices.c.period_start)).group_by(invoices.c.currency)
    rows = await tx.connection.execute(query.where(*matching(invoices, tenant_id=tenant_id)))
    starts = dict(rows.tuples().all())
    months = (await get_calendar(tx)).months(min([tx.now, *starts.values()]), tx.now)
    return {month.name for month in months}, set(starts)


def _sums(table: Table) -> list[ColumnElement[Any]]:
    return [func.count(), SumAmounts(table.c.subtotal), SumAmounts(table.c.tax)]


def _within(column: ColumnElement[datetime], month: Month) -> Conditions:
    return [column >= month.start, column < month.end]
