"""All of an invoice's arithmetic, as one pure function."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from billing.accounts.schemas import Tenant
from billing.amounts import Amount
from billing.currencies import percent_of, rounded
from billing.invoices.schemas import Accrual, Billed, CacheSavings, Line
from billing.invoices.terms import shared_out, terms_of
from billing.invoices.usage_lines import cache_savings, usage_lines
from billing.metering.metered import Metered
from billing.metering.uninvoiced import costs_by_quarter
from billing.plans.schemas import Plan, Subscription
from billing.promotions.schemas import Draw, Promotion
from billing.promotions.service import draws_for
from billing.settings.schemas import BillingSettings


@dataclass(frozen=True)
class Facts:
    tenant: Tenant
    settings: BillingSettings
    until: datetime
    usage: Sequence[Metered]
    undrawn: Mapping[Promotion, Amount]
    subscriptions: Sequence[tuple[Subscription, Plan]]
    billed: Sequence[Billed]


@dataclass(frozen=True)
class Charges:
    lines: list[Line]
    usage_cost: Amount
    promotion_used: Amount
    cache_savings: CacheSavings
    draws: list[Draw]
    accruals: list[Accrual]


def charges_for(facts: Facts) -> Charges:
    """Usage, less promotional credit; then the plan; then tax on all that."""
    currency = facts.tenant.currency
    lines = usage_lines(facts.usage, currency, facts.until)
    usage = Amount.sum(line.amount for line in lines)
    costs = costs_by_quarter(facts.usage)
    draws = list(draws_for(costs, facts.undrawn))
    cost, drawn = Amount.sum(costs.values()), Amount.sum(draw.amount for draw in draws)
    # Credit that pays for all the usage pays for its lines, however they were rounded.
    if promotion := usage if drawn == cost else min(rounded(drawn, currency), usage):
        lines.append(Line("promotion", "Promotional credit", -promotion, *_span(lines)))

    plan_lines, accruals = _plan_charges(facts, (usage, costs), (-promotion, _by_quarter(draws)))
    lines += plan_lines
    if lines and (percent := facts.tenant.tax_percent):
        tax = percent_of(Amount.sum(line.amount for line in lines), percent, currency)
        lines.append(Line("tax", f"{facts.settings.tax_name} {percent}%", tax, *_span(lines)))
    return Charges(lines, cost, drawn, cache_savings(facts.usage, currency), draws, accruals)


_RoundedAndExact = tuple[Amount, Mapping[datetime, Amount]]


def _plan_charges(
    facts: Facts, usage: _RoundedAndExact, promotion: _RoundedAndExact
) -> tuple[list[Line], list[Accrual]]:
    until = facts.until
    terms = list(terms_of(facts.subscriptions, facts.settings.zone, max([until, *usage[1]])))
    earlier = [accrual for one in facts.billed for accrual in one.accruals]
    parts = (shared_out(*whole, terms, facts.tenant.currency) for whole in (usage, promotion))
    lines, accruals = [], []
    for term, used, promoted in zip(terms, *parts, strict=True):
        accrual, its_lines = term.bill({"usage": used, "promotion": promoted}, earlier, until)
        lines += its_lines
        accruals += [accrual] if accrual else []
    return lines, accruals


def _by_quarter(draws: Sequence[Draw]) -> dict[datetime, Amount]:
    drawn: dict[datetime, Amount] = defaultdict(Amount)
    for draw in draws:
        drawn[draw.start] += draw.amount
    return drawn


def _span(lines: Sequence[Line]) -> tuple[datetime, datetime]:
    return min(line.period_start for line in lines), max(line.period_end for line in lines)
