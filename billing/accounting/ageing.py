"""What is owed, by how long it is overdue."""

from collections import defaultdict
from datetime import datetime, timedelta
from typing import get_args

from msgspec import Struct
from sqlalchemy import and_, or_, select

from saltgate.billing.accounting.query import Age, ReportQuery, ReportRow, Scope, with_totals
from saltgate.billing.accounting.repository import Span
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.store.transaction import Transaction, matching
from saltgate.billing.invoices.tables import invoices

_LIMITS: dict[Age, int] = {"not_due": 0, "days_1_30": 30, "days_31_60": 60, "days_61_90": 90}


class Receivable(Struct, frozen=True):
    """An invoice that is not settled. `days_overdue` counts each 24 hours begun since `due_at`."""

    id: str
    number: str
    tenant_id: str
    tenant_name: str
    issued_at: datetime
    due_at: datetime
    days_overdue: int
    age: Age
    total: Amount
    amount_remaining: Amount
    currency: str


class Ageing(ReportRow, frozen=True, kw_only=True):
    """`on_no_invoice` is owed though no invoice asks for it yet, as after a refund. All add up to `total`."""

    not_due: Amount
    days_1_30: Amount
    days_31_60: Amount
    days_61_90: Amount
    over_90: Amount
    on_no_invoice: Amount
    total: Amount


class AgeingReport(Struct, frozen=True):
    """What was owed just before `as_of`: for each currency, by tenant, and by invoice, longest due first."""

    as_of: datetime
    totals: list[Ageing]
    data: list[Ageing]
    invoices: list[Receivable]


async def ageing_report(tx: Transaction, query: ReportQuery) -> AgeingReport:
    """The ageing at the end of the query's month or range, or now. Its `age` chooses among the invoices."""
    query.take_only("the ageing", "to", "age")
    scope = await Scope.of(tx, query)
    as_of = min(scope.end or tx.now, tx.now)
    unpaid, sums = await _receivables(tx, scope, as_of), await Span(scope.tenant_id, None, scope.end).sums(tx)
    by_age: dict[tuple[str, Age], Amount] = defaultdict(Amount)
    for one in unpaid:
        by_age[one.tenant_id, one.age] += one.amount_remaining
    rows = []
    for tenant_id, (name, currency) in scope.customers.items():
        ages = {str(age): by_age[tenant_id, age] for age in get_args(Age)}
        total = max(sums[tenant_id]["balance"], Amount())
        rest = total - Amount.sum(ages.values())
        rows.append(
            Ageing(
                tenant_id=tenant_id,
                tenant_name=name,
                currency=currency,
                **ages,
                on_no_invoice=rest,
                total=total,
            )
        )
    return AgeingReport(as_of, *with_totals(rows), [one for one in unpaid if query.age in (None, one.age)])


async def _receivables(tx: Transaction, scope: Scope, as_of: datetime) -> list[Receivable]:
    columns, end = invoices.c, scope.end
    was_open = columns.status == "finalized"
    if end:
        # Any other was settled or voided before the end, and has stayed so.
        closed_since = or_(columns.paid_at >= end, columns.voided_at >= end)
        was_open = and_(columns.finalized_at < end, or_(was_open, closed_since))
    query = select(*columns["id", "number", "tenant_id", "finalized_at", "due_at", "total", "settlements"])
    query = query.where(was_open, *matching(invoices, tenant_id=scope.tenant_id))
    found = []
    for row in await tx.connection.execute(query.order_by(columns.due_at, columns.id)):
        settled = Amount.sum(one.amount for one in row.settlements if not (end and one.at and one.at >= end))
        if (customer := scope.customers.get(row.tenant_id)) and settled < row.total:
            days = max((as_of - row.due_at) // timedelta(days=1) + 1, 0)
            age: Age = next((age for age, limit in _LIMITS.items() if days <= limit), "over_90")
            names = row.id, row.number, row.tenant_id, customer.name
            amounts = row.total, row.total - settled, customer.currency
            found.append(Receivable(*names, row.finalized_at, row.due_at, days, age, *amounts))
    return found
