"""Whether two members can stand in for each other. Vectors of different models must never be mixed."""

from functools import lru_cache

import numpy as np

from saltgate.gateway.models.member import Member

_LEAST_COSINE = 0.95  # quantized copies of one model stay above this


def difference(member: Member, others: list[Member]) -> str | None:
    """Why `member` cannot serve the model that the first of `others` to be known does, if it cannot."""
    own = member.backend
    if own.kind is None:
        return None
    if (first := next((one for one in others if one.backend.kind), None)) and first.backend.kind != own.kind:
        return f"it is for {own.kind}, and {first.name} is for {first.backend.kind}"
    if not (own.encoder and own.encoder.sample):
        return None
    for other in others:
        if (encoder := other.backend.encoder) and encoder.sample:
            is_alike = _are_alike(own.encoder.sample, encoder.sample)
            return None if is_alike else f"its vectors are not those of {other.name}, so it has other weights"
    return None


@lru_cache(maxsize=1024)
def _are_alike(sample: bytes, other: bytes) -> bool:
    if len(sample) != len(other):
        return False
    first, second = np.frombuffer(sample, "<f4"), np.frombuffer(other, "<f4")
    return bool(first @ second >= _LEAST_COSINE * np.linalg.norm(first) * np.linalg.norm(second))
