"""All of an invoice's arithmetic, as one pure function."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from saltgate.billing.accounts.plans import Plan, Subscription
from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.accounts.settings import BillingSettings
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import percent_of, rounded
from saltgate.billing.core.months import Calendar
from saltgate.billing.invoices.schemas import Accrual, CacheSavings, InvoiceLine, InvoiceSummary
from saltgate.billing.invoices.terms import shared_out, terms_of
from saltgate.billing.invoices.usage_lines import cache_savings, usage_lines
from saltgate.billing.ledger.promotions import Promotion, PromotionDraw, draws_for
from saltgate.billing.metering.metered import MeteredUsage, costs_by_quarter


@dataclass(frozen=True)
class ChargeInputs:
    tenant: Tenant
    settings: BillingSettings
    calendar: Calendar
    until: datetime
    usage: Sequence[MeteredUsage]
    undrawn: Mapping[Promotion, Amount]
    subscriptions: Sequence[tuple[Subscription, Plan]]
    billed: Sequence[InvoiceSummary]


@dataclass(frozen=True)
class Charges:
    lines: list[InvoiceLine]
    usage_cost: Amount
    promotion_used: Amount
    cache_savings: CacheSavings
    draws: list[PromotionDraw]
    accruals: list[Accrual]


def charges_for(facts: ChargeInputs) -> Charges:
    """Work out an invoice's lines: usage less promotional credit, then the plan's, then tax on all that."""
    currency = facts.tenant.currency
    lines = usage_lines(facts.usage, currency, facts.until)
    usage = Amount.sum(line.amount for line in lines)
    costs = costs_by_quarter(facts.usage)
    draws = list(draws_for(costs, facts.undrawn))
    cost, drawn = Amount.sum(costs.values()), Amount.sum(draw.amount for draw in draws)
    # Credit that pays for all the usage pays for its lines, however they were rounded.
    if promotion := usage if drawn == cost else min(rounded(drawn, currency), usage):
        lines.append(InvoiceLine("promotion", "Promotional credit", -promotion, *_span(lines)))

    plan_lines, accruals = _plan_charges(facts, (usage, costs), (-promotion, _by_quarter(draws)))
    lines += plan_lines
    if lines and (percent := facts.tenant.tax_percent):
        tax = percent_of(Amount.sum(line.amount for line in lines), percent, currency)
        lines.append(InvoiceLine("tax", f"{facts.settings.tax_name} {percent}%", tax, *_span(lines)))
    return Charges(lines, cost, drawn, cache_savings(facts.usage, currency), draws, accruals)


_RoundedAndExact = tuple[Amount, Mapping[datetime, Amount]]


def _plan_charges(
    facts: ChargeInputs, usage: _RoundedAndExact, promotion: _RoundedAndExact
) -> tuple[list[InvoiceLine], list[Accrual]]:
    until = facts.until
    terms = list(terms_of(facts.subscriptions, facts.calendar, max([until, *usage[1]])))
    earlier = [accrual for one in facts.billed for accrual in one.accruals]
    parts = (shared_out(*whole, terms, facts.tenant.currency) for whole in (usage, promotion))
    lines, accruals = [], []
    for term, used, promoted in zip(terms, *parts, strict=True):
        accrual, its_lines = term.bill({"usage": used, "promotion": promoted}, earlier, until)
        lines += its_lines
        accruals += [accrual] if accrual else []
    return lines, accruals


def _by_quarter(draws: Sequence[PromotionDraw]) -> dict[datetime, Amount]:
    drawn: dict[datetime, Amount] = defaultdict(Amount)
    for draw in draws:
        drawn[draw.start] += draw.amount
    return drawn


def _span(lines: Sequence[InvoiceLine]) -> tuple[datetime, datetime]:
    return min(line.period_start for line in lines), max(line.period_end for line in lines)
