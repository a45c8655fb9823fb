"""Where alerts are posted, and what signs them."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class AlertConfig:
    url: str = field(repr=False)
    secret: bytes = field(repr=False)
