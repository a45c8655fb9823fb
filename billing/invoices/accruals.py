"""What earlier invoices billed, and what that leaves for the next one.

Whatever is not usage is billed in one way: work out what is due so far, and take off what the standing
invoices billed. So a month costs the same however it is cut into invoices, what a void or discarded invoice
held is billed again, and late usage or a corrected contract is put right by the next invoice.
"""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import NamedTuple

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import rounded
from saltgate.billing.core.months import Calendar
from saltgate.billing.invoices.schemas import Accrual, InvoiceLine, InvoiceSummary, LineKind

Amounts = dict[LineKind, Amount]  # signed as on an invoice


class Accrued(NamedTuple):
    """What an invoice bills for one source in one month: the record for later invoices, and the lines."""

    accrual: Accrual
    lines: list[InvoiceLine]


def totals_of(accruals: Iterable[Accrual]) -> Amounts:
    totals: Amounts = defaultdict(Amount)
    for kind, amount in (item for one in accruals for item in one.amounts.items()):
        totals[kind] += amount
    return totals


def total_for(source_id: str, accruals: Iterable[Accrual]) -> Amount:
    return Amount.sum(totals_of(one for one in accruals if one.source_id == source_id).values())


def unbilled(due: Amounts, billed: Amounts) -> Amounts:
    return {kind: change for kind, amount in due.items() if (change := amount - billed[kind])}


def due_by_now(so_far: Amount, billed: Amount, whole: Amount) -> Amount:
    """What is due of a month that is not over. An invoice of the past takes back nothing billed since."""
    return min(max(so_far, billed), whole)


def accruals_of(invoice: InvoiceSummary, tenant_id: str, currency: str, calendar: Calendar) -> list[Accrual]:
    """An invoice's accruals. If it did not store its usage by month, that counts in its last month."""
    if not invoice.usage_cost or any(one.source_id == tenant_id for one in invoice.accruals):
        return invoice.accruals
    month = calendar.month_of(invoice.period_end - timedelta.resolution)
    usage = Accrual(tenant_id, month.name, None, {"usage": rounded(invoice.usage_cost, currency)})
    return [*invoice.accruals, usage]


def period_until(start: datetime, end: datetime, until: datetime) -> tuple[datetime, datetime]:
    return start, max(start, min(end, until))
