"""Service tiers, as each API spells them."""

from typing import Literal

from saltgate.billing.prices.tiers import Tier
from saltgate.gateway.inference.tiers import WantedTier

TierName = Literal[
    "auto", "default", "priority", "flex", "scale", "fast", "ultrafast", "standard_only", "reserved"
]

WANTED_TIERS: dict[TierName, WantedTier] = {
    "auto": "auto",
    "scale": "auto",
    "reserved": "auto",
    "default": "default",
    "standard_only": "default",
    "priority": "priority",
    "fast": "priority",
    "ultrafast": "priority",
    "flex": "flex",
}


def openai_name(tier: str) -> str:
    return {"reserved": "scale", "batch": "default"}.get(tier, tier)


def anthropic_name(tier: Tier) -> str:
    return {"reserved": "priority", "default": "standard"}.get(tier, tier)
