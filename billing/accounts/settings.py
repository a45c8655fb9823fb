"""The operator's billing settings. They are in the database, so that all workers and commands agree."""

from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from msgspec import UNSET, Meta, Struct, UnsetType, field
from sqlalchemy import Column, Integer, Table, select

from saltgate.billing.core.fields import Label, Paragraph
from saltgate.billing.core.months import Calendar, EarlierZone
from saltgate.billing.core.store.columns import StructColumn, metadata
from saltgate.billing.core.store.transaction import Transaction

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
    """How the operator bills. `note` is printed on each invoice, and can say how to pay.

    Months end in `timezone`, from the month after the one in which it is set.
    """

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
    """A change to the billing settings. A field that is left out stays as it is."""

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


billing_settings = Table(
    "billing_settings",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),  # there is one row
    Column("settings", StructColumn(BillingSettings), nullable=False),
    Column("earlier_zones", StructColumn(tuple[EarlierZone, ...]), nullable=False, server_default="[]"),
)


async def get_settings(tx: Transaction) -> BillingSettings:
    settings: BillingSettings = await tx.scalar_one(select(billing_settings.c.settings))
    return settings


async def get_calendar(tx: Transaction) -> Calendar:
    row = (await tx.connection.execute(select(billing_settings))).one()
    return Calendar(row.settings.timezone, row.earlier_zones)
