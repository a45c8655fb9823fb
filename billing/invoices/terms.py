"""A plan's lines. A term is the part of one month that a tenant spent on one plan.

Each invoice bills what a term has come to so far, less what earlier ones billed of it. So a month costs the
same however it is cut into invoices, and usage that arrives late still counts toward its own month.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from fractions import Fraction

from saltgate.billing.accounts.plans import Plan, Subscription
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import percent_of, rounded
from saltgate.billing.core.months import Calendar, Month
from saltgate.billing.invoices.schemas import Accrual, InvoiceLine, LineKind

Amounts = dict[LineKind, Amount]  # signed as on an invoice


@dataclass(frozen=True)
class Term:
    subscription_id: str
    plan: Plan
    month: Month
    start: datetime
    end: datetime

    def bill(
        self, used: Amounts, earlier: Iterable[Accrual], until: datetime
    ) -> tuple[Accrual | None, list[InvoiceLine]]:
        """The term's lines on this invoice, given its usage and promotional credit (`used`) in the term."""
        if until <= self.start < self.end and not any(used.values()):
            return None, []
        own = [one for one in earlier if (one.source_id, one.month) == self._key]
        billed: Amounts = defaultdict(Amount)
        for kind, amount in (item for one in own for item in one.amounts.items()):
            billed[kind] += amount
        # A share is kept once it is final, so that a change in a time zone's rules cannot reopen a month.
        kept = next((Fraction(one.share) for one in own if one.share), None)
        share = self.share(self.end) if kept is None else kept
        due = self._due(billed["usage"] + used["usage"], billed["promotion"] + used["promotion"], share)
        if not (is_over := until >= self.end):
            # Usage is still to come. An `until` in the past takes back no fee that was billed since.
            for kind, so_far in self._fees(self.share(until)).items():
                due[kind] = min(max(so_far, billed[kind]), due[kind])
            due["minimum"] = min(billed["minimum"], due["minimum"])
        new = {kind: change for kind, amount in due.items() if (change := amount - billed[kind])}
        if not new and not any(used.values()):
            return None, []
        accrual = Accrual(*self._key, str(share) if is_over else None, used | new)
        period = self.start, max(self.start, min(self.end, until))
        lines = [InvoiceLine(kind, self._describe(kind), amount, *period) for kind, amount in new.items()]
        return accrual, lines

    def _due(self, usage: Amount, promotion: Amount, share: Fraction) -> Amounts:
        plan, currency = self.plan, self.plan.currency
        fee = Amount.sum((fees := self._fees(share)).values())
        unpaid = max(usage + promotion, Amount())
        included = min(rounded(plan.included_credit.fraction * share, currency), unpaid)
        discount = percent_of(unpaid - included, plan.discount_percent, currency)
        # Promotional credit counts as spent. Otherwise the minimum would take it back.
        short = rounded(plan.minimum_spend.fraction * share, currency) - (fee + usage - included - discount)
        minimum = max(short, Amount()) if plan.minimum_spend else Amount()
        return fees | {"included_credit": -included, "discount": -discount, "minimum": minimum}

    def _fees(self, share: Fraction) -> Amounts:
        monthly: Amounts = {"fee": self.plan.monthly_fee, "reservation": self.plan.reservation_fee}
        return {kind: rounded(fee.fraction * share, self.plan.currency) for kind, fee in monthly.items()}

    @property
    def _key(self) -> tuple[str, str]:
        return self.subscription_id, self.month.name

    def share(self, until: datetime) -> Fraction:
        passed, whole = max(until, self.start) - self.start, self.month.end - self.month.start
        return Fraction(passed // timedelta.resolution, whole // timedelta.resolution)

    def _describe(self, kind: LineKind) -> str:
        plan = self.plan
        what = {
            "fee": f"fee of {plan.monthly_fee} a month",
            "reservation": f"reservation of {plan.reserved_tokens_per_minute} tokens a minute",
            "included_credit": "included usage",
            "discount": f"{plan.discount_percent}% off usage",
            "minimum": f"shortfall to the minimum of {plan.minimum_spend} a month",
        }
        return f"{plan.name}, {what[kind]}"


def terms_of(
    history: Iterable[tuple[Subscription, Plan]], calendar: Calendar, until: datetime
) -> Iterator[Term]:
    """The terms of a tenant's subscriptions that start by `until`."""
    for subscription, plan in history:
        start = subscription.starts_at
        while start <= min(until, subscription.ends_at or until):
            month = calendar.month_of(start)
            yield Term(subscription.id, plan, month, start, min(month.end, subscription.ends_at or month.end))
            start = month.end


def shared_out(
    total: Amount, costs: Mapping[datetime, Amount], terms: Sequence[Term], currency: str
) -> list[Amount]:
    """Each term's part of a rounded `total`, in proportion to its part of the exact `costs`."""
    whole = Amount.sum(costs.values()).fraction or 1
    parts, exact, given = [], Amount(), Amount()
    for term in terms:
        exact += Amount.sum(cost for start, cost in costs.items() if term.start <= start < term.end)
        parts.append(rounded(total.fraction * exact.fraction / whole, currency) - given)
        given += parts[-1]
    return parts
