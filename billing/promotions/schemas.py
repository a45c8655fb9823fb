from datetime import datetime
from typing import NamedTuple

from msgspec import Struct

from billing.amounts import Amount
from billing.fields import Instant, Label


class NewPromotion(Struct, frozen=True, forbid_unknown_fields=True):
    """One is given for each `reference`, however often it is sent. `expires_at` rounds up to 15 minutes."""

    amount: Amount
    reference: Label
    expires_at: Instant


class Promotion(Struct, frozen=True):
    """It pays for usage from `starts_at` until `expires_at`. `expired` is what was left by then."""

    id: str
    tenant_id: str
    amount: Amount
    reference: str
    starts_at: datetime
    expires_at: datetime
    expired: Amount | None


class PromotionBalance(Promotion, frozen=True):
    remaining: Amount


class Draw(NamedTuple):
    """What a promotion pays of the usage in the quarter of an hour from `start`."""

    promotion_id: str
    start: datetime
    amount: Amount
