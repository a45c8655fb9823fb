from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated

from msgspec import Meta, Struct

from saltgate.billing.core.amounts import Amount

WebAddress = Annotated[str, Meta(max_length=2000, pattern=r"^https?://[!-~]+$")]

# In the metadata of what we make at Stripe. Whatever lacks them is somebody else's.
TENANT_TAG = "saltgate_tenant"
INVOICE_TAG = "saltgate_invoice"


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
