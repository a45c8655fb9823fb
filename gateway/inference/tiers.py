"""From the tier that a request asks for to the one that it is served and billed in."""

from typing import Literal

from billing.accounts.schemas import Tenant
from billing.prices.tiers import Tier
from engine.messages import Lane, Standing

WantedTier = Literal["auto", "priority", "default", "flex", "batch"]

MAY_BE_RESERVED = ("auto", "priority")

# Priority and flex are weights and not lanes, so that neither a flood of the one nor the other is starved.
_PLACES: dict[Tier, tuple[Lane, float]] = {
    "reserved": ("first", 1),
    "priority": ("shared", 8),
    "default": ("shared", 1),
    "flex": ("shared", 1 / 8),
    "batch": ("spare", 1),
}


def standing_of(tenant: Tenant, tier: Tier, *, buys_leases: bool) -> Standing:
    """Other requests may wait for a lease that is being written, so its writer cannot wait for idle time."""
    lane, factor = _PLACES["flex" if tier == "batch" and buys_leases else tier]
    return Standing(
        tenant.id, (tenant.limits.weight or 1) * factor, lane, is_patient=tier in ("flex", "batch")
    )
