"""The money that a tenant has with the operator, and that no invoice has taken yet."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple, Self

from msgspec.structs import replace

from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import decimal_places, rounded_down
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices.schemas import (
    ISSUED,
    CreditNote,
    Invoice,
    InvoiceSummary,
    Movement,
    SettledAs,
    Settlement,
    SettlementKind,
    Statement,
)
from saltgate.billing.invoices.tables import credit_notes
from saltgate.billing.ledger.payments import Payment, payments_of
from saltgate.billing.ledger.schemas import EntryKind, LedgerEntry
from saltgate.billing.ledger.service import entries_of_kinds

_MONEY: dict[EntryKind, str] = {
    "credit": "Credit",
    "payment": "Payment",
    "refund": "Refund",
    "dispute": "Disputed payment",
    "write_off": "Written off",
    "credit_note": "Credit note",
    "credit_note_tax": "Tax of credit note",
}


class Source(NamedTuple):
    """Something that can pay invoices, and how much. Its other fields are those of a `Settlement`."""

    kind: SettlementKind
    id: str
    reference: str | None
    amount: Amount
    is_from_stripe: bool = False

    @classmethod
    def of_payment(cls, payment: Payment) -> Self:
        return cls(payment.kind, payment.id, payment.reference, payment.amount, payment.method == "stripe")

    @classmethod
    def of_note(cls, note: CreditNote) -> Self:
        return cls("credit_note", note.id, note.number, note.total)

    def settlement(self, amount: Amount, at: datetime | None) -> Settlement:
        return Settlement(self.kind, self.id, self.reference, amount, at)


@dataclass(frozen=True)
class Funds:
    """A tenant's unspent money. `amount` is negative if Stripe took some back after it had paid a bill.

    `sources` are what it consists of, oldest first.
    """

    amount: Amount
    sources: Sequence[Source]
    entries: Sequence[LedgerEntry]
    billed: Sequence[InvoiceSummary]

    @classmethod
    async def read(cls, tx: Transaction, tenant_id: str, billed: Sequence[InvoiceSummary]) -> Self:
        entries = await entries_of_kinds(tx, tenant_id, _MONEY)
        issued = [one for one in billed if one.status in ISSUED]
        taken = Amount.sum(one.total - one.amount_remaining for one in issued)
        amount = Amount.sum(entry.change for entry in entries) - taken
        sources = await _unspent_sources(tx, tenant_id, issued, amount) if amount > Amount() else []
        return cls(amount, sources, entries[::-1], billed)

    def payable(self, currency: str) -> Amount:
        return rounded_down(self.amount, decimal_places(currency))

    def draw(self, amount: Amount, at: datetime | None) -> tuple[list[Settlement], "Funds"]:
        """The settlements that pay `amount` from the oldest money, and the funds that are then left."""
        left = _less(self.sources, amount)
        drawn = (
            one.settlement(one.amount - rest.amount, at) for one, rest in zip(self.sources, left, strict=True)
        )
        return [one for one in drawn if one.amount], Funds(
            self.amount - amount, left, self.entries, self.billed
        )

    def applied_to(self, invoice: Invoice, tenant: Tenant, since: datetime) -> Invoice:
        """The invoice, paid from the funds as far as they go. A statement lists movements from `since`."""
        paid = min(self.payable(tenant.currency), invoice.total)
        return replace(
            invoice,
            paid_from_balance=paid,
            amount_due=invoice.total - paid,
            amount_remaining=invoice.total - paid,
            statement=self._statement(invoice, since) if tenant.billing == "prepaid" else None,
        )

    def _statement(self, invoice: Invoice, start: datetime) -> Statement:
        """A statement that follows on from earlier periods, in whatever order they are finalized."""
        so_far = [entry for entry in self.entries if entry.created_at < invoice.period_end]
        movements = [
            Movement(one.created_at, ", ".join(filter(None, (_MONEY[one.kind], one.reference))), one.change)
            for one in so_far
            if start <= one.created_at
        ]
        earlier = [one for one in self.billed if (one.period_end, one.id) < (invoice.period_end, invoice.id)]
        movements += (  # a period that bills a void statement again spans those that followed it
            Movement(one.period_end - timedelta.resolution, "Charges on another statement", -one.total)
            for one in earlier
            if start < one.period_end and one.total
        )
        movements.sort(key=lambda one: one.at)
        at_end = Amount.sum(entry.change for entry in so_far) - Amount.sum(one.total for one in earlier)
        opening = at_end - Amount.sum(one.amount for one in movements)
        return Statement(opening, movements, at_end - invoice.total)


def net_settlements(settlements: Iterable[Settlement]) -> list[Settlement]:
    """One settlement for each source, less what was taken back. It has the time of the first."""
    net: dict[str | None, Settlement] = {}
    for one in settlements:
        first = net.get(one.source_id)
        net[one.source_id] = replace(first, amount=first.amount + one.amount) if first else one
    return [one for one in net.values() if one.amount]


def outcome_of(settlements: Iterable[Settlement]) -> SettledAs:
    kinds = {one.kind for one in net_settlements(settlements) if one.amount > Amount()}
    return "written_off" if "write_off" in kinds else "credited" if kinds == {"credit_note"} else "paid"


def standing_notes(notes: Sequence[CreditNote]) -> list[CreditNote]:
    """The credit notes that are neither reversals nor reversed."""
    reversed_ids = {note.reverses_id for note in notes}
    return [note for note in notes if not note.reverses_id and note.id not in reversed_ids]


async def _unspent_sources(
    tx: Transaction, tenant_id: str, issued: Sequence[InvoiceSummary], amount: Amount
) -> list[Source]:
    """What is left of each source. Together they come to `amount`."""
    standing = [one for one in await payments_of(tx, tenant_id) if one.stands]
    notes = await tx.all(credit_notes, CreditNote, credit_notes.c.tenant_id == tenant_id)
    sources = [*map(Source.of_payment, standing), *map(Source.of_note, standing_notes(notes))]
    sources += (Source("invoice", one.id, one.number, -one.total) for one in issued)
    spent: dict[str | None, Amount] = defaultdict(Amount)
    for settlement in (one for invoice in issued for one in invoice.settlements):
        spent[settlement.source_id] += settlement.amount
    left = [one._replace(amount=one.amount - spent[one.id]) for one in sources if one.amount > spent[one.id]]
    left.sort(key=lambda one: one.id.partition("_")[2])  # by age
    # Refunds, disputes and credit notes in place of write-offs lower the funds without naming a source.
    replaced = -Amount.sum(
        one.amount for one in standing if one.kind == "write_off" and one.amount < Amount()
    )
    left = _less(left, min(replaced, _sum(left) - amount), lambda one: one.kind == "write_off")
    left = _less(left, _sum(left) - amount, lambda one: one.is_from_stripe)
    return _less(left, _sum(left) - amount)


def _less(
    sources: Iterable[Source], amount: Amount, may_pay: Callable[[Source], bool] = lambda _: True
) -> list[Source]:
    """The sources, with as much of `amount` as they have taken from the first that may pay it."""
    left = []
    for one in sources:
        part = min(one.amount, amount) if may_pay(one) else Amount()
        left.append(one._replace(amount=one.amount - part))
        amount -= part
    return left


def _sum(sources: Iterable[Source]) -> Amount:
    return Amount.sum(one.amount for one in sources)
