from datetime import datetime
from typing import Literal, NamedTuple

from msgspec import Struct

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.fields import Label

Account = Literal["tenant", "revenue", "funding", "write_offs", "promotions", "tax", "rounding"]
EntryKind = Literal[
    "usage",
    "credit",
    "write_off",
    "promotion",
    "promotion_expiry",
    "fee",
    "reservation",
    "included_credit",
    "discount",
    "drafted_credit",
    "minimum",
    "commitment",
    "one_off",
    "recurring",
    "tax",
    "rounding",
    "payment",
    "refund",
    "dispute",
    "credit_note",
    "credit_note_tax",
]

# An invoice's lines of these kinds are entered when it is finalized.
INVOICED_KINDS: tuple[EntryKind, ...] = (
    *("included_credit", "discount", "fee", "reservation", "minimum"),
    *("commitment", "one_off", "recurring", "tax"),
)

# Each entry is between the tenant's account and this one.
OTHER_ACCOUNT: dict[EntryKind, Account] = {
    "usage": "revenue",
    "credit": "funding",
    "write_off": "write_offs",
    "promotion": "promotions",
    "promotion_expiry": "promotions",
    "fee": "revenue",
    "reservation": "revenue",
    "included_credit": "revenue",
    "discount": "revenue",
    "drafted_credit": "revenue",
    "minimum": "revenue",
    "commitment": "revenue",
    "one_off": "revenue",
    "recurring": "revenue",
    "tax": "tax",
    "rounding": "rounding",
    "payment": "funding",
    "refund": "funding",
    "dispute": "funding",
    "credit_note": "revenue",
    "credit_note_tax": "tax",
}


class NewEntry(NamedTuple):
    """An entry to be made. `change` is what it adds to the tenant's balance."""

    kind: EntryKind
    change: Amount
    reference: str | None = None


class NewCredit(Struct, frozen=True, forbid_unknown_fields=True):
    """Money to add to a balance. Each `reference` counts once, however often it is sent."""

    amount: Amount
    reference: Label


class NewWriteOff(Struct, frozen=True, forbid_unknown_fields=True):
    """A debt to give up, all of it without `amount`. Each `reference` counts once, however often sent."""

    reference: Label
    amount: Amount | None = None


class NewReversal(Struct, frozen=True, forbid_unknown_fields=True):
    """A request to reverse something that was entered by mistake. The tenant can see the `reason`."""

    reason: Label


class Reversed(Struct, frozen=True):
    """What the audit log keeps of a reversal."""

    amount: Amount
    reference: str | None
    reason: str


class LedgerEntry(Struct, frozen=True):
    """Moves `amount` from the `debit` account to the `credit` one, so the ledger always balances."""

    id: str
    tenant_id: str
    kind: EntryKind
    debit: Account
    credit: Account
    amount: Amount
    currency: str
    reference: str | None
    created_at: datetime

    @property
    def change(self) -> Amount:
        """What the entry added to the tenant's balance."""
        return self.amount if self.credit == "tenant" else -self.amount
