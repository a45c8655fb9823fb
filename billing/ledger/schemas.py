from datetime import datetime
from typing import Literal

from msgspec import Struct

from billing.amounts import Amount
from billing.fields import Label

Account = Literal["tenant", "revenue", "funding", "write_offs"]
EntryKind = Literal["usage", "credit", "write_off"]


class NewCredit(Struct, frozen=True, forbid_unknown_fields=True):
    """A tenant is credited once for each `reference`, however often it is sent."""

    amount: Amount
    reference: Label


class LedgerEntry(Struct, frozen=True):
    """Moves `amount` from the `debit` account to the `credit` one, so the books balance by construction."""

    id: str
    tenant_id: str
    kind: EntryKind
    debit: Account
    credit: Account
    amount: Amount
    currency: str
    reference: str | None
    created_at: datetime
