"""Shares an hourly cost among tenants.

Each quarter of an hour is shared by the tokens that the member computed for each tenant in it, which are all
but cache reads. A quarter without any is idle, and nobody's. So a share does not depend on a report's range.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import NamedTuple

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.clock import QUARTER_HOUR
from saltgate.billing.core.currencies import from_units

COMPUTED = "uncached", "cache_write", "output"

_HOURS_IN_A_QUARTER = Amount("0.25")
_FEWEST_PLACES = 9


class Shares(NamedTuple):
    by_tenant: dict[str, Amount]
    idle_hours: Amount


def share_hours(
    per_hour: Amount, start: datetime, end: datetime, computed: Mapping[datetime, Mapping[str, int]]
) -> Shares:
    """Shares the cost from `start` to `end`. `computed` has each busy quarter's tokens, by tenant."""
    per_quarter = per_hour * _HOURS_IN_A_QUARTER
    places = max(_FEWEST_PLACES, len(str(per_quarter).partition(".")[2]))
    whole = int(per_quarter.fraction * 10**places)
    busy = [tokens for quarter, tokens in computed.items() if start <= quarter < end]
    units: Counter[str] = Counter()
    for tokens in busy:
        for tenant_id, part in _apportioned(whole, tokens):
            units[tenant_id] += part
    idle_quarters = (end - start) // QUARTER_HOUR - len(busy)
    by_tenant = {tenant_id: from_units(part, places) for tenant_id, part in units.items()}
    return Shares(by_tenant, Amount(idle_quarters) * _HOURS_IN_A_QUARTER)


def _apportioned(whole: int, weights: Mapping[str, int]) -> Iterable[tuple[str, int]]:
    """Whole parts in proportion to `weights`. Rounding the running total makes them add up to `whole`."""
    total, weight_so_far, given = sum(weights.values()), 0, 0
    for name, weight in sorted(weights.items()):
        weight_so_far += weight
        due = whole * weight_so_far // total
        yield name, due - given
        given = due
