"""A month's summary: how each tenant's balance got from its start to its end."""

from dataclasses import replace
from datetime import datetime

from msgspec import Struct

from saltgate.billing.accounting.balances import Balance, balances_at
from saltgate.billing.accounting.figures import Figures
from saltgate.billing.accounting.query import ReportQuery, ReportRow, Scope, with_totals
from saltgate.billing.accounting.repository import Span
from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.store.transaction import Transaction


class Summary(ReportRow, frozen=True, kw_only=True):
    """Closing balance = opening + billed - voided - paid + reversed + refunded - credited - written_off.

    A balance is what is owed, so credit is negative. `tax` is the part of billed - voided - credited that is
    tax, and `usage` is what was recorded in the month. The fields after them are balances at its end.
    """

    opening_balance: Amount
    billed: Amount
    voided: Amount
    paid: Amount
    reversed: Amount
    refunded: Amount
    credited: Amount
    written_off: Amount
    closing_balance: Amount
    tax: Amount
    usage: Amount
    receivable: Amount
    customer_credit: Amount
    uninvoiced_usage: Amount
    uninvoiced_promotions: Amount
    promotions_spent: Amount
    unused_credit: Amount


class MonthSummary(Struct, frozen=True):
    """A billing month, for each currency and by tenant. Once it `is_over`, its figures never change."""

    month: str
    start: datetime
    end: datetime
    timezone: str
    is_over: bool
    totals: list[Summary]
    data: list[Summary]


async def month_summary(tx: Transaction, query: ReportQuery) -> MonthSummary:
    """The summary of the query's month, or else of this one. `tx` is a snapshot."""
    query.take_only("a month's summary")
    calendar = await get_calendar(tx)
    month = calendar.month_named(query.month) if query.month else calendar.month_of(tx.now)
    if month.start > tx.now:
        raise InvalidInputError.of("month", f"is {month.name}, which has not begun.")
    scope = await Scope.of(tx, replace(query, month=month.name))
    moved = await Span(scope.tenant_id, month.start, month.end).sums(tx)
    rows = [
        _summary(moved[one], closing) for one, closing in (await balances_at(tx, scope, month.end)).items()
    ]
    return MonthSummary(*month, month.end <= tx.now, *with_totals(rows))


def _summary(moved: Figures, closing: Balance) -> Summary:
    return Summary(
        tenant_id=closing.tenant_id,
        tenant_name=closing.tenant_name,
        currency=closing.currency,
        opening_balance=closing.balance - moved["balance"],
        billed=moved["billed"],
        voided=moved["voided"],
        paid=moved["paid"],
        reversed=moved["reversed"],
        refunded=moved["refunded"],
        credited=moved["credited"],
        written_off=moved["written_off"],
        closing_balance=closing.balance,
        tax=moved["tax"],
        usage=moved["usage"],
        receivable=closing.receivable,
        customer_credit=closing.customer_credit,
        uninvoiced_usage=closing.uninvoiced_usage,
        uninvoiced_promotions=closing.uninvoiced_promotions,
        promotions_spent=closing.promotions_spent,
        unused_credit=closing.unused_credit,
    )
