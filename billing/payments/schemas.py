import re
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated

from msgspec import Meta, Struct

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.fields import optional_label

WebAddress = Annotated[str, Meta(max_length=2000, pattern=r"^https?://[!-~]+$")]

# In the metadata of what we make at Stripe. Whatever lacks them is somebody else's.
TENANT_TAG = "saltgate_tenant"
INVOICE_TAG = "saltgate_invoice"
COPY_TAG = "saltgate_copy"  # counts an invoice's copies from 1
CARD_TAG = "saltgate_card"  # the serial number of a page that saves a card
CHARGE_TAG = "saltgate_charge"


@dataclass(frozen=True)
class StripeConfig:
    key: str = field(repr=False)
    webhook_secret: str | None = field(default=None, repr=False)
    url: str | None = None

    @property
    def mode(self) -> str:
        return "test" if "_test_" in self.key else "live"


class NewTopUp(Struct, frozen=True, forbid_unknown_fields=True):
    """Credit to buy. Stripe sends the payer on to `success_url`, or back to `cancel_url`."""

    amount: Amount
    success_url: WebAddress
    cancel_url: WebAddress | None = None


class TopUp(Struct, frozen=True):
    """A Stripe Checkout Session. The tenant is credited once somebody has paid at `url`."""

    id: str
    tenant_id: str
    amount: Amount
    currency: str
    url: str
    expires_at: datetime


def checked_customer_id(text: str | None) -> str | None:
    customer_id = optional_label(text, "stripe_customer_id")
    if customer_id and not re.fullmatch(r"cus_[0-9A-Za-z_]+", customer_id):
        raise InvalidInputError.of("stripe_customer_id", "must be a Stripe customer's id, which begins cus_.")
    return customer_id
