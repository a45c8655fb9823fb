"""From the tier that a request asks for to the one that it is served and billed in."""

from typing import Literal

from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.prices.tiers import Tier
from saltgate.engine.messages import PriorityClass, SchedulingParams

WantedTier = Literal["auto", "priority", "default", "flex", "batch"]

MAY_BE_RESERVED = ("auto", "priority")

# Priority and flex differ by weight and not by class, so that a flood of the one cannot starve the other.
_CLASSES: dict[Tier, tuple[PriorityClass, float]] = {
    "reserved": ("high", 1),
    "priority": ("normal", 8),
    "default": ("normal", 1),
    "flex": ("normal", 1 / 8),
    "batch": ("low", 1),
}


def scheduling_of(tenant: Tenant, tier: Tier, *, buys_leases: bool) -> SchedulingParams:
    """The request's rank. Others may wait for a lease, so its writer never waits for idle time."""
    priority, factor = _CLASSES["flex" if tier == "batch" and buys_leases else tier]
    return SchedulingParams(
        tenant.id, (tenant.limits.weight or 1) * factor, priority, may_wait=tier in ("flex", "batch")
    )
