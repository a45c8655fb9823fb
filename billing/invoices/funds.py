"""The money that a tenant has with the operator, and that no invoice has taken yet."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Self

from msgspec.structs import replace

from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import decimal_places, rounded_down
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices.schemas import ISSUED, Invoice, InvoiceSummary, Movement, Statement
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


@dataclass(frozen=True)
class Funds:
    """A tenant's unspent money. `amount` is negative if some was taken back after it had paid a bill."""

    amount: Amount
    entries: Sequence[LedgerEntry]
    billed: Sequence[InvoiceSummary]

    @classmethod
    async def read(cls, tx: Transaction, tenant_id: str, billed: Sequence[InvoiceSummary]) -> Self:
        entries = await entries_of_kinds(tx, tenant_id, _MONEY)
        taken = Amount.sum(one.total - one.amount_remaining for one in billed if one.status in ISSUED)
        return cls(Amount.sum(entry.change for entry in entries) - taken, entries[::-1], billed)

    def payable(self, currency: str) -> Amount:
        return rounded_down(self.amount, decimal_places(currency))

    def applied_to(self, invoice: Invoice, tenant: Tenant, since: datetime) -> Invoice:
        """The invoice, paid from the funds as far as they go. A statement lists movements from `since`."""
        paid, statement = min(self.payable(tenant.currency), invoice.total), None
        if tenant.billing == "prepaid":
            paid, statement = invoice.total, self._statement(invoice, since)
        due = invoice.total - paid
        return replace(
            invoice, paid_from_balance=paid, amount_due=due, amount_remaining=due, statement=statement
        )

    def _statement(self, invoice: Invoice, start: datetime) -> Statement:
        """A statement that follows on from earlier periods, in whatever order they are finalized."""
        so_far = [entry for entry in self.entries if entry.created_at < invoice.period_end]
        movements = [
            Movement(one.created_at, ", ".join(filter(None, (_MONEY[one.kind], one.reference))), one.change)
            for one in so_far
            if start <= one.created_at
        ]
        earlier = (one for one in self.billed if (one.period_end, one.id) < (invoice.period_end, invoice.id))
        at_end = Amount.sum(entry.change for entry in so_far) - Amount.sum(one.total for one in earlier)
        opening = at_end - Amount.sum(one.amount for one in movements)
        return Statement(opening, movements, at_end - invoice.total)
