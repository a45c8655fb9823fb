"""Payments: the ledger's entries for money that came or went back and for write-offs, with their details."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal, NamedTuple, Self

from msgspec import Struct
from sqlalchemy import Column, ColumnElement, ForeignKey, Index, Text, func, select

from saltgate.billing.accounts.repository import of_tenant
from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.accounts.tables import tenant_table_of
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.months import check_month_filter
from saltgate.billing.core.store.columns import SumAmounts
from saltgate.billing.core.store.transaction import Page, PageRequest, Transaction, matching
from saltgate.billing.ledger.schemas import LedgerEntry, NewEntry
from saltgate.billing.ledger.service import ledger_entries, post, unused_reference
from saltgate.billing.outbox.messages import notify

PaymentKind = Literal["payment", "credit", "refund", "dispute", "write_off"]
PaymentMethod = Literal["manual", "stripe"]


class Payment(Struct, frozen=True, kw_only=True):
    """Money that came or went back, or a write-off. `id` is that of its entry in the ledger.

    `amount` is what it added to the balance. A reversal is of the same kind as the one that it names in
    `reverses_id`, has the opposite amount, and gives a `reason`.
    """

    id: str
    tenant_id: str
    kind: PaymentKind
    method: PaymentMethod
    amount: Amount
    currency: str
    reference: str | None
    invoice_id: str | None
    invoice_number: str | None
    created_at: datetime
    reverses_id: str | None = None
    reason: str | None = None
    reversed_at: datetime | None = None

    @property
    def stands(self) -> bool:
        """Whether it counts: it is neither a reversal nor reversed."""
        return not (self.reverses_id or self.reversed_at)

    @property
    def can_be_reversed(self) -> bool:
        return self.stands and self.method == "manual" and self.amount > Amount()

    @property
    def noun(self) -> str:
        return self.kind.replace("_", "-")


class PaymentEntry(NamedTuple):
    """A payment to be entered. Its fields are those of a `Payment`."""

    kind: PaymentKind
    amount: Amount
    reference: str | None
    method: PaymentMethod = "manual"
    invoice_id: str | None = None
    invoice_number: str | None = None
    reverses_id: str | None = None
    reason: str | None = None


payments = tenant_table_of(
    "payments",
    Payment,
    Column("id", ForeignKey(ledger_entries.c.id), primary_key=True),
    Column("reverses_id", Text, unique=True),
    Index(None, "created_at"),  # those of a month
    noun="payment",
)


@dataclass(frozen=True)
class PaymentFilter:
    """Which payments to list, from `start` until before `end`. Without a `kind`, all but write-offs."""

    tenant_id: str | None = None
    kind: PaymentKind | None = None
    method: PaymentMethod | None = None
    invoice_id: str | None = None
    start: datetime | None = None
    end: datetime | None = None

    async def in_month(self, tx: Transaction, name: str | None) -> Self:
        """The filter for a billing month such as "2027-01", or without one as it is."""
        if not name:
            return self
        check_month_filter(name)
        month = (await get_calendar(tx)).month_named(name)
        return replace(self, start=month.start, end=month.end)

    @property
    def where(self) -> list[ColumnElement[bool]]:
        where = matching(payments, tenant_id=self.tenant_id, method=self.method, invoice_id=self.invoice_id)
        where.append(payments.c.kind == self.kind if self.kind else payments.c.kind != "write_off")
        if self.start:
            where.append(payments.c.created_at >= self.start)
        if self.end:
            where.append(payments.c.created_at < self.end)
        return where


async def list_payments(tx: Transaction, page: PageRequest, which: PaymentFilter) -> Page[Payment]:
    theirs = await of_tenant(tx, payments, which.tenant_id)
    return await tx.page(payments, Payment, page, *theirs, *which.where)


async def payment_totals(tx: Transaction, which: PaymentFilter) -> dict[str, Amount]:
    """The sum in each currency, net of reversals, refunds and disputes."""
    sums = select(payments.c.currency, SumAmounts(payments.c.amount)).where(*which.where).group_by("currency")
    return dict((await tx.connection.execute(sums.order_by("currency"))).all())


async def payment_months(tx: Transaction, tenant_id: str | None) -> list[str]:
    """The names of the billing months since the first payment."""
    first = select(func.min(payments.c.created_at)).where(*matching(payments, tenant_id=tenant_id))
    return [one.name for one in (await get_calendar(tx)).months(await tx.scalar_one(first) or tx.now, tx.now)]


async def get_payment(tx: Transaction, payment_id: str, *, tenant_id: str | None = None) -> Payment:
    return await tx.get(payments, Payment, payment_id, *matching(payments, tenant_id=tenant_id))


async def payments_of(tx: Transaction, tenant_id: str, **values: object) -> list[Payment]:
    """A tenant's payments and write-offs with these values, newest first."""
    return await tx.all(payments, Payment, *matching(payments, tenant_id=tenant_id, **values))


async def entry_of(tx: Transaction, payment: Payment) -> LedgerEntry:
    return await tx.get(ledger_entries, LedgerEntry, payment.id)


async def enter_payment(tx: Transaction, tenant_id: str, new: PaymentEntry) -> Payment:
    """Post an amount that is not zero, and keep its details. The caller holds the lock on invoicing."""
    reference = None
    if new.reference or new.reverses_id:
        words = filter(None, [new.invoice_number, new.reference, new.reverses_id and "reversed"])
        reference = await unused_reference(tx, tenant_id, new.kind, " ".join(words))
    [entry] = await post(tx, tenant_id, NewEntry(new.kind, new.amount, reference))
    payment = Payment(
        id=entry.id, tenant_id=tenant_id, currency=entry.currency, created_at=tx.now, **new._asdict()
    )
    await tx.add(payments, payment)
    await notify(tx, payment.id, tenant_id)
    return payment


async def enter_reversal(tx: Transaction, payment: Payment, reason: str) -> Payment:
    await tx.update(payments, payments.c.id == payment.id, reversed_at=tx.now)
    opposite = PaymentEntry(
        payment.kind,
        -payment.amount,
        payment.reference,
        invoice_id=payment.invoice_id,
        invoice_number=payment.invoice_number,
        reverses_id=payment.id,
        reason=reason,
    )
    return await enter_payment(tx, payment.tenant_id, opposite)
