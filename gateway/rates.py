import math
from typing import NamedTuple


class RateStatus(NamedTuple):
    """What is left of a limit for a minute: the tenant's or the key's, whichever has less."""

    unit: str  # "requests" or "tokens"
    limit: int
    remaining: int
    reset_ms: int


def duration(span_ms: int) -> str:
    minutes, seconds = divmod(math.ceil(span_ms / 1000), 60)
    return f"{minutes}m{seconds}s" if minutes else f"{seconds}s"
