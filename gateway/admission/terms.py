from datetime import datetime

from msgspec import Struct

from saltgate.billing.accounts.schemas import Caller
from saltgate.billing.prices.schemas import Price
from saltgate.billing.prices.tiers import Tier


class RequestTerms(Struct, frozen=True):
    """What is fixed when a request is admitted: who pays, at which price, and in which tier."""

    request_id: str
    route: str
    caller: Caller
    price: Price
    admitted_at: datetime
    tier: Tier = "default"
