from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from msgspec import UNSET, Meta, Struct, UnsetType, field

from billing.fields import Label, Paragraph

Days = Annotated[int, Meta(ge=0, le=365)]
Percents = Annotated[list[Annotated[int, Meta(ge=1, le=100)]], Meta(max_length=20)]
Prefix = Annotated[str, Meta(max_length=16)]  # Stripe takes numbers of up to 26 characters
Collection = Literal["send_invoice", "charge_automatically"]


class Party(Struct, frozen=True):
    """The seller or the buyer, as an invoice names it."""

    name: str | None = None
    address: str | None = None
    email: str | None = None
    tax_id: str | None = None


class PartyChange(Struct, frozen=True, forbid_unknown_fields=True):
    name: Label | UnsetType | None = UNSET
    address: Paragraph | UnsetType | None = UNSET
    email: Label | UnsetType | None = UNSET
    tax_id: Label | UnsetType | None = UNSET


class BillingSettings(Struct, frozen=True):
    """Months close in `timezone`. `note` is printed on each invoice, and can say how to pay."""

    seller: Party = Party()
    timezone: str = "UTC"
    invoice_prefix: str = "INV-"
    credit_note_prefix: str = "CN-"
    tax_name: str = "Tax"
    note: str | None = None
    days_to_pay: int = 30
    finalize_automatically: bool = True
    suspend_after_days_overdue: int | None = None
    budget_alert_percents: list[int] = field(default_factory=lambda: [50, 80, 95])
    stripe_collection: Collection = "send_invoice"

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.timezone)


class BillingSettingsChange(Struct, frozen=True, forbid_unknown_fields=True):
    """What is left out stays as it is."""

    seller: PartyChange | UnsetType = UNSET
    timezone: Label | UnsetType = UNSET
    invoice_prefix: Prefix | UnsetType = UNSET
    credit_note_prefix: Prefix | UnsetType = UNSET
    tax_name: Label | UnsetType = UNSET
    note: Paragraph | UnsetType | None = UNSET
    days_to_pay: Days | UnsetType = UNSET
    finalize_automatically: bool | UnsetType = UNSET
    suspend_after_days_overdue: Days | UnsetType | None = UNSET
    budget_alert_percents: Percents | UnsetType = UNSET
    stripe_collection: Collection | UnsetType = UNSET
