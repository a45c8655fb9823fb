"""The money that a tenant has with the operator, and that no invoice has taken yet."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Self

from msgspec.structs import replace

from billing.accounts.schemas import Tenant
from billing.amounts import Amount
from billing.currencies import decimal_places, rounded_down
from billing.invoices.schemas import ISSUED, Billed, Invoice, Movement, Statement
from billing.ledger.repository import entries_of_kinds
from billing.ledger.schemas import EntryKind, LedgerEntry
from billing.store.transaction import Transaction

_MONEY: dict[EntryKind, str] = {
    "credit": "Credit",
    "payment": "Payment",
    "refund": "Refund",
    "dispute": "Disputed payment",
    "write_off": "Written off",
    "credit_note": "Credit note",
    "credit_note_tax": "Tax of credit note",
}


@dataclass(frozen=True)
class Funds:
    """`amount` is negative if money was taken back after it had paid for something."""

    amount: Amount
    entries: Sequence[LedgerEntry]
    billed: Sequence[Billed]

    @classmethod
    async def read(cls, tx: Transaction, tenant_id: str, billed: Sequence[Billed]) -> Self:
        entries = await entries_of_kinds(tx, tenant_id, _MONEY)
        taken = Amount.sum(one.total - one.amount_remaining for one in billed if one.status in ISSUED)
        return cls(Amount.sum(entry.change for entry in entries) - taken, entries[::-1], billed)

    def payable(self, currency: str) -> Amount:
        return rounded_down(self.amount, decimal_places(currency))

    def applied_to(self, invoice: Invoice, tenant: Tenant, since: datetime) -> Invoice:
        """A prepaid tenant's statement lists the movements from `since`."""
        paid, statement = min(self.payable(tenant.currency), invoice.total), None
        if tenant.billing == "prepaid":
            paid, statement = invoice.total, self._statement(invoice, since)
        due = invoice.total - paid
        return replace(
            invoice, paid_from_balance=paid, amount_due=due, amount_remaining=due, statement=statement
        )

    def _statement(self, invoice: Invoice, start: datetime) -> Statement:
        """It follows on from the periods before its own, in whatever order they are finalized."""
        so_far = [entry for entry in self.entries if entry.created_at < invoice.period_end]
        movements = [
            Movement(one.created_at, ", ".join(filter(None, (_MONEY[one.kind], one.reference))), one.change)
            for one in so_far
            if start <= one.created_at
        ]
        earlier = (one for one in self.billed if (one.period_end, one.id) < (invoice.period_end, invoice.id))
        at_end = Amount.sum(entry.change for entry in so_far) - Amount.sum(one.total for one in earlier)
        return Statement(
            at_end - Amount.sum(one.amount for one in movements), movements, at_end - invoice.total
        )
