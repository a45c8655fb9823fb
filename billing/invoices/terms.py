"""A plan's lines. A term is the part of one month that a tenant spent on one plan."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from fractions import Fraction

from saltgate.billing.accounts.plans import Plan, Subscription
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import amount_text, rounded
from saltgate.billing.core.months import Calendar, Month
from saltgate.billing.invoices.accruals import Accrued, Amounts, due_by_now, period_until, totals_of, unbilled
from saltgate.billing.invoices.discounts import Discount
from saltgate.billing.invoices.schemas import Accrual, InvoiceLine, LineKind


@dataclass(frozen=True)
class Term:
    subscription_id: str
    plan: Plan
    month: Month
    start: datetime
    end: datetime

    def bill(
        self, used: Amounts, paid_usage: Amount, earlier: Iterable[Accrual], until: datetime
    ) -> Iterator[Accrued]:
        """The term's lines, given this invoice's usage and promotional credit in it, rounded and exact."""
        has_usage = bool(paid_usage) or any(used.values())
        if until <= self.start < self.end and not has_usage:
            return
        billed = totals_of(own := self.own(earlier))
        # A share is kept once it is final, so that a change in a time zone's rules cannot reopen a month.
        kept = next((Fraction(one.share) for one in own if one.share), None)
        share = self.share(self.end) if kept is None else kept
        usage, promotion = billed["usage"] + used["usage"], billed["promotion"] + used["promotion"]
        exact = Amount.sum(map(_paid_usage, own)) + paid_usage
        due, discount = self._due(usage, promotion, exact, share)
        if not (is_over := until >= self.end):
            for kind, so_far in self._fees(self.share(until)).items():
                due[kind] = due_by_now(so_far, billed[kind], due[kind])
            due["minimum"] = due_by_now(Amount(), billed["minimum"], due["minimum"])  # usage is still to come
        if (new := unbilled(due, billed)) or has_usage:
            texts = self._descriptions() | {"discount": discount.describe(-billed["discount"])}
            for kind in (one for one in ("fee", "reservation", "minimum") if due[one] < billed[one]):
                texts[kind] += f", less {amount_text(billed[kind], self.plan.currency)} billed earlier"
            period = period_until(self.start, self.end, until)
            yield Accrued(
                Accrual(*self._key, str(share) if is_over else None, used | new, paid_usage),
                [InvoiceLine(kind, f"{self.plan.name}, {texts[kind]}", new[kind], *period) for kind in new],
            )

    def own(self, accruals: Iterable[Accrual]) -> list[Accrual]:
        return [one for one in accruals if (one.source_id, one.month) == self._key]

    def _due(
        self, usage: Amount, promotion: Amount, exact: Amount, share: Fraction
    ) -> tuple[Amounts, Discount]:
        plan, currency = self.plan, self.plan.currency
        fee = Amount.sum((fees := self._fees(share)).values())
        unpaid = max(usage + promotion, Amount())
        allowance = rounded(plan.included_credit.fraction * share, currency)
        included = min(allowance, unpaid)
        discount = Discount.on(unpaid - included, exact - allowance, plan, share)
        # Promotional credit counts as spent. Otherwise the minimum would take it back.
        spent = fee + usage - included - discount.amount
        short = rounded(plan.minimum_spend.fraction * share, currency) - spent
        minimum = max(short, Amount()) if plan.minimum_spend else Amount()
        return fees | {
            "included_credit": -included,
            "discount": -discount.amount,
            "minimum": minimum,
        }, discount

    def _fees(self, share: Fraction) -> Amounts:
        monthly: Amounts = {"fee": self.plan.monthly_fee, "reservation": self.plan.reservation_fee}
        return {kind: rounded(fee.fraction * share, self.plan.currency) for kind, fee in monthly.items()}

    @property
    def _key(self) -> tuple[str, str]:
        return self.subscription_id, self.month.name

    def share(self, until: datetime) -> Fraction:
        return self.month.share(self.start, until)

    def _descriptions(self) -> dict[LineKind, str]:
        plan = self.plan
        return {
            "fee": f"fee of {plan.monthly_fee} a month",
            "reservation": f"reservation of {plan.reserved_tokens_per_minute} tokens a minute",
            "included_credit": "included usage",
            "minimum": f"shortfall to the minimum of {plan.minimum_spend} a month",
        }


def _paid_usage(accrual: Accrual) -> Amount:
    amounts = totals_of([accrual])
    return amounts["usage"] + amounts["promotion"] if accrual.paid_usage is None else accrual.paid_usage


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
