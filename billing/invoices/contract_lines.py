"""The lines of an invoice that bill fixed charges and commitments."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from fractions import Fraction

from saltgate.billing.accounts.contract_schemas import Commitment, FixedCharge, MonthUse
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import amount_text, rounded
from saltgate.billing.core.months import Calendar, Month
from saltgate.billing.invoices.accruals import Accrued, due_by_now, period_until, totals_of
from saltgate.billing.invoices.schemas import Accrual, InvoiceLine


def fixed_charge_lines(
    charge: FixedCharge, earlier: Sequence[Accrual], calendar: Calendar, until: datetime
) -> Iterator[Accrued]:
    """A line for each month in which the charge has come to more, or less, than was billed."""
    if charge.starts_at > until:
        return
    own = [one for one in earlier if one.source_id == charge.id]
    for month in calendar.months(charge.starts_at, until):
        billed = totals_of(one for one in own if one.month == month.name)[charge.kind]
        if new := due_by_now(_due(charge, month, until), billed, _due(charge, month, month.end)) - billed:
            yield _accrued(charge.id, month, _fixed_line(charge, month, new, billed, until))


def _due(charge: FixedCharge, month: Month, until: datetime) -> Amount:
    if charge.withdrawn_at:
        return Amount()
    if charge.kind == "one_off":
        share = Fraction(month.start <= charge.starts_at < month.end)
    else:
        share = month.share(charge.starts_at, min(until, charge.ends_at or until))
    return rounded(charge.amount.fraction * share, charge.currency)


def _fixed_line(
    charge: FixedCharge, month: Month, new: Amount, billed: Amount, until: datetime
) -> InvoiceLine:
    start, text = max(charge.starts_at, month.start), charge.description
    end = start if charge.kind == "one_off" else min(month.end, charge.ends_at or month.end)
    if charge.withdrawn_at:
        text += ", withdrawn"
    elif new < Amount():
        text, start, end = f"{text}, billed past its end", max(start, end), month.end
    elif new != charge.amount:
        each = amount_text(charge.unit_amount, charge.currency)
        text += f", prorated from {charge.quantity:,} at {each} a month"
        text += f", less {amount_text(billed, charge.currency)} billed earlier" if billed else ""
    quantity, price = (charge.quantity, charge.unit_amount) if new == charge.amount else (None, None)
    return InvoiceLine(charge.kind, text, new, *period_until(start, end, until), quantity, price)


def drawn_down(commitment: Commitment, accruals: Iterable[Accrual]) -> Iterator[MonthUse]:
    """The usage in each of the commitment's months as the plan charges for it, before promotional credit."""
    in_term = [one for one in accruals if commitment.first_month <= one.month <= commitment.last_month]
    for month in sorted({one.month for one in in_term}):
        totals = totals_of(its := [one for one in in_term if one.month == month])
        usage = totals_of(one for one in its if one.source_id == commitment.tenant_id)["usage"]
        used = usage + totals["included_credit"] + totals["discount"] + totals["minimum"]
        if usage or used:
            yield MonthUse(month, usage, used)


def true_up_lines(
    commitment: Commitment, accruals: Sequence[Accrual], calendar: Calendar, until: datetime
) -> Iterator[Accrued]:
    """The shortfall, once the last month is over. `accruals` include this invoice's other ones.

    A true-up belongs to the last month. If a correction has moved that, the old one is given back.
    """
    own = [one for one in accruals if one.source_id == commitment.id]
    used = Amount.sum(one.used for one in drawn_down(commitment, accruals))
    for month in map(calendar.month_named, sorted({commitment.last_month, *(one.month for one in own)})):
        applies = month.name == commitment.last_month and not commitment.cancelled_at
        short = max(commitment.amount - used, Amount()) if applies else Amount()
        billed = totals_of(one for one in own if one.month == month.name)["commitment"]
        if month.end <= until and (new := short - billed):
            text = _describe_true_up(commitment, used if applies else None, billed)
            yield _accrued(commitment.id, month, InvoiceLine("commitment", text, new, month.start, month.end))


def _describe_true_up(commitment: Commitment, used: Amount | None, billed: Amount) -> str:
    currency = commitment.currency
    name = f"Commitment of {amount_text(commitment.amount, currency)} for {commitment.term}"
    if used is None:
        why = "cancelled" if commitment.cancelled_at else "its term has changed"
        return f"{name}, true-up given back: {why}"
    earlier = f", less {amount_text(billed, currency)} billed earlier" if billed else ""
    return f"{name}, true-up: {amount_text(used, currency)} used{earlier}"


def _accrued(source_id: str, month: Month, line: InvoiceLine) -> Accrued:
    return Accrued(Accrual(source_id, month.name, None, {line.kind: line.amount}), [line])
