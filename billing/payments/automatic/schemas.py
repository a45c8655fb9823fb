from datetime import datetime
from typing import Literal

from msgspec import Struct

from saltgate.billing.core.amounts import Amount
from saltgate.billing.payments.schemas import WebAddress

Status = Literal["off", "on", "paused", "stopped"]
Cause = Literal[
    "cap_reached",
    "suspended",
    "declined",
    "authentication_required",
    "card_removed",
    "refused",
    "not_enough",
    "payment_reversed",
    "postpaid",
    "operator",
    "restored",
]

EXPLANATIONS: dict[Cause, str] = {
    "cap_reached": "Another top-up would pass the monthly cap. Raise the cap, or wait for the next month.",
    "suspended": "Nothing is charged while the account is suspended.",
    "declined": "The card was declined. Replace it or ask its bank, then resume.",
    "authentication_required": "The card's bank wants its holder's approval. Save it again, then resume.",
    "card_removed": "The card was removed. Save a card, then resume.",
    "refused": "Stripe refused the charge. Check the amount and the card, then resume.",
    "not_enough": "The last top-up did not cover what was owed. Top up by hand, then resume.",
    "payment_reversed": "A payment was refunded or disputed. Resume if the card is to be charged again.",
    "postpaid": "The account now pays by invoice.",
    "operator": "The operator stopped it.",
    "restored": "The service was restored from a backup. Check the card and the amounts, then resume.",
}


class Terms(Struct, frozen=True, forbid_unknown_fields=True):
    """Charge `amount` when less than `threshold` is left to spend, up to `monthly_cap` a billing month."""

    threshold: Amount
    amount: Amount
    monthly_cap: Amount


class Card(Struct, frozen=True):
    brand: str
    last4: str
    exp_month: int
    exp_year: int

    def __str__(self) -> str:
        return f"{self.brand.capitalize()} ending in {self.last4}"


class NewCard(Struct, frozen=True, forbid_unknown_fields=True):
    """Asks for a page on which to save a card. With an `amount`, the card also pays a top-up there."""

    success_url: WebAddress
    cancel_url: WebAddress | None = None
    amount: Amount | None = None


class CardPage(Struct, frozen=True):
    """A Stripe Checkout Session. The card is saved once somebody has entered it at `url`, and agreed."""

    id: str
    tenant_id: str
    amount: Amount | None
    currency: str
    url: str
    expires_at: datetime


class AutoTopUp(Struct, frozen=True):
    """A tenant's automatic top-up. If `paused` it goes on by itself; if `stopped`, when the tenant says so.

    `cause` is for programs and `explanation` for people. `charged_this_month` counts against the cap.
    """

    tenant_id: str
    status: Status
    cause: Cause | None
    explanation: str | None
    terms: Terms | None
    card: Card | None
    currency: str
    month: str
    charged_this_month: Amount
    is_charging: bool
