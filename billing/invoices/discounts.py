"""A plan's discount on a month's usage: flat, graduated or by volume."""

from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple, Self

from saltgate.billing.accounts.discount_bands import DiscountBand
from saltgate.billing.accounts.plans import Plan
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import amount_text, rounded


class _Part(NamedTuple):
    percent: Amount
    usage: Amount


@dataclass(frozen=True)
class Discount:
    """The discount on some usage, as the parts of that usage that get each percentage."""

    plan: Plan
    parts: list[_Part]

    @classmethod
    def on(cls, usage: Amount, exact: Amount, plan: Plan, share: Fraction) -> Self:
        """The discount on `usage`, as its lines were rounded, in a `share` of a month.

        The `exact` cost picks a volume band, so that rounding on several invoices cannot tip it into another.
        """
        bands = bands_of(plan, share)
        if plan.discount_mode == "volume":
            reached = [one for one in bands if one.from_usage <= max(rounded(exact, plan.currency), Amount())]
            return cls(plan, [_Part(reached[-1].percent, usage)])
        ends = [min(one.from_usage, usage) for one in bands[1:]] + [usage]
        parts = (_Part(one.percent, end - one.from_usage) for one, end in zip(bands, ends, strict=True))
        return cls(plan, [part for part in parts if part.usage > Amount()])

    @property
    def amount(self) -> Amount:
        return rounded(
            Amount.sum(one.percent * one.usage for one in self.parts).fraction / 100, self.plan.currency
        )

    def describe(self, billed: Amount) -> str:
        """How the discount came about, and how much of it earlier invoices gave."""
        plan = self.plan
        if not plan.discount_bands:
            return f"{plan.discount_percent}% off usage"
        parts = (f"{one.percent}% of {amount_text(one.usage, plan.currency)}" for one in self.parts)
        earlier = f", less {amount_text(billed, plan.currency)} given earlier" if billed else ""
        return f"{plan.discount_mode} discount on the month's usage: {' + '.join(parts) or 'none'}{earlier}"


def bands_of(plan: Plan, share: Fraction) -> list[DiscountBand]:
    """All of a plan's bands, from 0 on, prorated for a `share` of a month."""
    return [
        DiscountBand(rounded(one.from_usage.fraction * share, plan.currency), one.percent)
        for one in plan.all_bands
    ]
