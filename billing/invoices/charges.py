"""All of an invoice's arithmetic, as one pure function."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from saltgate.billing.accounts.contract_schemas import Contract
from saltgate.billing.accounts.plans import Plan, Subscription
from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.accounts.settings import BillingSettings
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import percent_of, rounded
from saltgate.billing.core.months import Calendar, Month
from saltgate.billing.invoices.accruals import Accrued, Amounts, accruals_of
from saltgate.billing.invoices.contract_lines import fixed_charge_lines, true_up_lines
from saltgate.billing.invoices.schemas import Accrual, CacheSavings, InvoiceLine, InvoiceSummary
from saltgate.billing.invoices.terms import Term, terms_of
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
    contract: Contract

    def earlier_accruals(self) -> list[Accrual]:
        """What the standing invoices billed, less what was given back by credit notes."""
        credited = {
            (one.id, invoice_id) for one in self.contract.terms for invoice_id in one.credited_invoice_ids
        }
        return [
            accrual
            for invoice in self.billed
            for accrual in accruals_of(invoice, self.tenant.id, self.tenant.currency, self.calendar)
            if (accrual.source_id, invoice.id) not in credited
        ]


@dataclass(frozen=True)
class Charges:
    lines: list[InvoiceLine]
    usage_cost: Amount
    promotion_used: Amount
    cache_savings: CacheSavings
    draws: list[PromotionDraw]
    accruals: list[Accrual]


def charges_for(facts: ChargeInputs) -> Charges:
    """Work out an invoice's lines: usage, promotional credit, the plan's, the contract's, and tax."""
    currency = facts.tenant.currency
    lines = usage_lines(facts.usage, currency, facts.until)
    usage = Amount.sum(line.amount for line in lines)
    costs = costs_by_quarter(facts.usage)
    draws = list(draws_for(costs, facts.undrawn))
    cost, drawn = Amount.sum(costs.values()), Amount.sum(draw.amount for draw in draws)
    # Credit that pays for all the usage pays for its lines, however they were rounded.
    if promotion := usage if drawn == cost else min(rounded(drawn, currency), usage):
        lines.append(InvoiceLine("promotion", "Promotional credit", -promotion, *_span(lines)))

    accrued = _accrue(facts, _Spread(usage, costs), _Spread(promotion, _by_quarter(draws)))
    lines += [line for one in accrued for line in one.lines]
    accruals = [one.accrual for one in accrued]
    lines += tax_lines(lines, facts.tenant, facts.settings)
    return Charges(lines, cost, drawn, cache_savings(facts.usage, currency), draws, accruals)


def tax_lines(lines: Sequence[InvoiceLine], tenant: Tenant, settings: BillingSettings) -> list[InvoiceLine]:
    """The tax on all of an invoice's other lines, if there is any to pay."""
    if not lines or not (percent := tenant.tax_percent):
        return []
    tax = percent_of(Amount.sum(line.amount for line in lines), percent, tenant.currency)
    return [InvoiceLine("tax", f"{settings.tax_name} {percent}%", tax, *_span(lines))]


@dataclass(frozen=True)
class _Spread:
    """A total as its lines were rounded, and the `exact` amounts behind it, by quarter of an hour."""

    total: Amount
    exact: Mapping[datetime, Amount]

    def exact_in(self, period: Month | Term) -> Amount:
        return Amount.sum(cost for start, cost in self.exact.items() if period.start <= start < period.end)

    def shared_out(self, periods: Sequence[Month | Term], currency: str) -> Iterator[Amount]:
        """Each period's part of the total, in proportion to its part of the exact amounts."""
        whole, exact, given = Amount.sum(self.exact.values()).fraction or 1, Amount(), Amount()
        for period in periods:
            exact += self.exact_in(period)
            so_far = rounded(self.total.fraction * exact.fraction / whole, currency)
            yield so_far - given
            given = so_far


def _accrue(facts: ChargeInputs, usage: _Spread, promotion: _Spread) -> list[Accrued]:
    """All that is billed beside usage. Commitments come last, since the plan's lines draw them down."""
    earlier, calendar, until = facts.earlier_accruals(), facts.calendar, facts.until
    accrued = [*_usage_by_month(facts, usage), *_plan_charges(facts, usage, promotion, earlier)]
    for charge in facts.contract.fixed_charges:
        accrued += fixed_charge_lines(charge, earlier, calendar, until)
    so_far = earlier + [one.accrual for one in accrued]
    for commitment in facts.contract.commitments:
        accrued += true_up_lines(commitment, so_far, calendar, until)
    return accrued


def _usage_by_month(facts: ChargeInputs, usage: _Spread) -> Iterator[Accrued]:
    """Kept for every tenant, since a commitment may be entered, or moved, after its months were invoiced."""
    months = sorted(set(map(facts.calendar.month_of, usage.exact)))
    for month, part in zip(months, usage.shared_out(months, facts.tenant.currency), strict=True):
        yield Accrued(Accrual(facts.tenant.id, month.name, None, {"usage": part}), [])


def _plan_charges(
    facts: ChargeInputs, usage: _Spread, promotion: _Spread, earlier: Sequence[Accrual]
) -> Iterator[Accrued]:
    terms = list(terms_of(facts.subscriptions, facts.calendar, max([facts.until, *usage.exact])))
    parts = (whole.shared_out(terms, facts.tenant.currency) for whole in (usage, promotion))
    for term, cost, promoted in zip(terms, *parts, strict=True):
        used: Amounts = {"usage": cost, "promotion": -promoted}
        yield from term.bill(used, usage.exact_in(term) - promotion.exact_in(term), earlier, facts.until)


def _by_quarter(draws: Sequence[PromotionDraw]) -> dict[datetime, Amount]:
    drawn: dict[datetime, Amount] = defaultdict(Amount)
    for draw in draws:
        drawn[draw.start] += draw.amount
    return drawn


def _span(lines: Sequence[InvoiceLine]) -> tuple[datetime, datetime]:
    return min(line.period_start for line in lines), max(line.period_end for line in lines)
