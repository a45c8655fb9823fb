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

    @classmethod
    async def read(cls, tx: Transaction, tenant_id: str, billed: Sequence[Billed]) -> Self:
        entries = await entries_of_kinds(tx, tenant_id, _MONEY)
        taken = Amount.sum(one.total - one.amount_remaining for one in billed if one.status in ISSUED)
        return cls(Amount.sum(entry.change for entry in entries) - taken, entries[::-1])

    def applied_to(self, invoice: Invoice, tenant: Tenant, since: datetime) -> Invoice:
        """A prepaid tenant's statement lists the movements from `since`."""
        paid, statement = invoice.total, None
        if tenant.billing == "prepaid":
            statement = self._statement(since, invoice.period_end, invoice.total)
        else:
            paid = min(rounded_down(self.amount, decimal_places(tenant.currency)), invoice.total)
        due = invoice.total - paid
        return replace(
            invoice, paid_from_balance=paid, amount_due=due, amount_remaining=due, statement=statement
        )

    def _statement(self, start: datetime, end: datetime, total: Amount) -> Statement:
        movements = [
            Movement(
                entry.created_at, ", ".join(filter(None, (_MONEY[entry.kind], entry.reference))), entry.change
            )
            for entry in self.entries
            if start <= entry.created_at < end
        ]
        at_end = self.amount - Amount.sum(entry.change for entry in self.entries if entry.created_at >= end)
        return Statement(at_end - Amount.sum(one.amount for one in movements), movements, at_end - total)
