"""What each tenant owed or had in credit at a moment, and what was on no invoice yet."""

from datetime import UTC, datetime
from itertools import pairwise

from msgspec import Struct
from msgspec.structs import replace

from saltgate.billing.accounting.query import ReportQuery, ReportRow, Scope, with_totals
from saltgate.billing.accounting.repository import Span
from saltgate.billing.accounting.usage_totals import usage_between
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.ledger.promotions import Promotion, draws_for, promotions


class Balance(ReportRow, frozen=True, kw_only=True):
    """`balance` is all invoices less all that settled them: `receivable` less `customer_credit`.

    Of `uninvoiced_promotions`, `promotions_spent` pays for part of `uninvoiced_usage`. `unused_credit` is
    what the rest of that usage leaves of `customer_credit`. `ledger_balance` is the tenant's own `balance`.
    """

    balance: Amount
    receivable: Amount
    customer_credit: Amount
    uninvoiced_usage: Amount
    uninvoiced_promotions: Amount
    promotions_spent: Amount
    unused_credit: Amount
    ledger_balance: Amount


class BalanceReport(Struct, frozen=True):
    """Balances just before `as_of`, for each currency and by tenant."""

    as_of: datetime
    totals: list[Balance]
    data: list[Balance]


async def balance_report(tx: Transaction, query: ReportQuery) -> BalanceReport:
    """Balances at the end of the query's month or range, or now. `tx` is a snapshot."""
    query.take_only("balances", "to")
    scope = await Scope.of(tx, query)
    balances = await balances_at(tx, scope, scope.end)
    return BalanceReport(min(scope.end or tx.now, tx.now), *with_totals(list(balances.values())))


async def balances_at(tx: Transaction, scope: Scope, moment: datetime | None) -> dict[str, Balance]:
    sums, balances = await Span(scope.tenant_id, None, moment).sums(tx), {}
    for tenant_id, (name, currency) in scope.customers.items():
        its = sums[tenant_id]
        balance, usage, promoted = its["balance"], its["uninvoiced_usage"], its["uninvoiced_promotions"]
        spent, credit = Amount(), max(-balance, Amount())
        if usage and promoted:
            spent = max(min(promoted - await _promotions_left(tx, tenant_id, moment), usage), Amount())
        balances[tenant_id] = Balance(
            tenant_id=tenant_id,
            tenant_name=name,
            currency=currency,
            balance=balance,
            receivable=max(balance, Amount()),
            customer_credit=credit,
            uninvoiced_usage=usage,
            uninvoiced_promotions=promoted,
            promotions_spent=spent,
            unused_credit=max(credit - (usage - spent), Amount()),
            ledger_balance=promoted - balance - usage,
        )
    return balances


async def _promotions_left(tx: Transaction, tenant_id: str, moment: datetime | None) -> Amount:
    """What was left of the tenant's promotions. Usage counts by when it was recorded, which never changes."""
    until = moment or datetime.max.replace(tzinfo=UTC)
    entries = await Span(tenant_id, None, moment).entries(tx)
    expiries = [one for one in entries if one.kind == "promotion_expiry"]
    theirs = promotions.c.tenant_id == tenant_id, promotions.c.starts_at < until
    spendable, left = {}, {}
    for promotion in await tx.all(promotions, Promotion, *theirs):
        one, amount = replace(promotion, reversed_at=None), promotion.amount
        if promotion.reversed_at and promotion.reversed_at < until:
            # It still pays for what invoices had taken of it.
            amount += Amount.sum(
                entry.change for entry in expiries if entry.created_at == promotion.reversed_at
            )
        elif all(entry.created_at < one.expires_at for entry in expiries):
            left[one] = amount
        spendable[one] = max(amount, Amount())
    ends = {min(end, until) for one in spendable for end in (one.starts_at, one.expires_at)}
    costs = {
        start: Amount.sum((await usage_between(tx, tenant_id, start, end)).values())
        for start, end in pairwise(sorted(ends) if left else [])
    }
    drawn = (draw.amount for draw in draws_for(costs, spendable) if draw.promotion in left)
    return Amount.sum(left.values()) - Amount.sum(drawn)
