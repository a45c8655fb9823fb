from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from msgspec import Struct

AlertType = Literal[
    "budget.threshold",
    "balance.low",
    "invoice.finalized",
    "invoice.overdue",
    "tenant.suspended",
    "payment.failed",
    "payment.reversed",
]


class Alert(Struct, frozen=True):
    id: str
    type: AlertType
    tenant_id: str
    data: dict[str, Any]
    created_at: datetime
    delivered_at: datetime | None


@dataclass(frozen=True)
class AlertConfig:
    url: str = field(repr=False)
    secret: bytes = field(repr=False)
