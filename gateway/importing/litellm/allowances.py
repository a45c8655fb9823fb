"""Limits that can be shared out and combined exactly, and that are rounded down only at the end."""

from collections import defaultdict
from dataclasses import dataclass, replace
from datetime import datetime
from fractions import Fraction
from typing import Any, Self

from saltgate.billing.accounts.limits import ModelLimits, PriorSpend, SomeLimits
from saltgate.billing.core.currencies import rounded_down

_PLACES = 12


@dataclass(frozen=True)
class Cap:
    """One of the fields of `Limits`, for all models or for one. `used` of it is gone, `until` a time."""

    name: str
    amount: Fraction
    model: str | None = None
    used: Fraction = Fraction()
    until: datetime | None = None


@dataclass(frozen=True)
class Allowance:
    """All of its caps hold. `models` are those that it allows, and `None` is all."""

    caps: tuple[Cap, ...] = ()
    models: frozenset[str] | None = None

    def __and__(self, other: Self) -> Self:
        lists = [one for one in (self.models, other.models) if one is not None]
        return type(self)(self.caps + other.caps, frozenset.intersection(*lists) if lists else None)

    def share(self, holders: int) -> Self:
        caps = (replace(cap, amount=cap.amount / holders, used=cap.used / holders) for cap in self.caps)
        return replace(self, caps=tuple(caps))

    def as_limits(self, schema: type[SomeLimits], every_model: frozenset[str]) -> SomeLimits:
        by_model: defaultdict[str | None, list[Cap]] = defaultdict(list)
        for cap in self.caps:
            by_model[cap.model].append(cap)
        own, allowed = by_model.pop(None, []), self.models
        if shut := {cap.model for cap in self.caps if _is_shut(cap)}:
            allowed = frozenset() if None in shut else (every_model if allowed is None else allowed) - shut
        models = {name: ModelLimits(**_lowest(caps)) for name, caps in by_model.items() if name}
        return schema(
            **_lowest(own),
            allowed_models=None if allowed is None else sorted(allowed),
            models=models or None,
            prior_spend=_prior_spend(own) or None,
        )


def _is_shut(cap: Cap) -> bool:
    """A rate of 0 lets nothing through, and the lowest rate here is 1."""
    return not cap.amount and not cap.name.endswith("_budget")


def _lowest(caps: list[Cap]) -> dict[str, Any]:
    lowest: dict[str, Any] = {}
    for cap in sorted(caps, key=lambda one: one.amount, reverse=True):
        is_money = cap.name.endswith("_budget")
        lowest[cap.name] = rounded_down(cap.amount, _PLACES) if is_money else max(1, int(cap.amount))
    return lowest


def _prior_spend(caps: list[Cap]) -> list[PriorSpend]:
    """What takes each budget down to the least that is left of any of its caps."""
    spends = []
    for name in ("daily_budget", "monthly_budget"):
        alike = [cap for cap in caps if cap.name == name]
        lowest = min((cap.amount for cap in alike), default=Fraction())
        if lower := [
            (cap.amount - cap.used, cap.until)
            for cap in alike
            if cap.until and cap.amount - cap.used < lowest
        ]:
            left, until = max(min(left for left, _ in lower), Fraction()), max(until for _, until in lower)
            spends.append(
                PriorSpend(name, rounded_down(lowest, _PLACES) - rounded_down(left, _PLACES), until)
            )
    return spends
