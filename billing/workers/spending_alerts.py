"""Checks budgets and balances from time to time and raises alerts, so that recording usage need not."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from saltgate.billing.accounts.schemas import Caller, Tenant
from saltgate.billing.accounts.settings import get_calendar, get_settings
from saltgate.billing.accounts.tables import tenants
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.metering.budgets import Budget, budgets_in_use, spent_of_all
from saltgate.billing.metering.throttling import throttled_write
from saltgate.billing.outbox.alerts import AlertType, raise_alert

_AT_ONCE = 20


class _DueAlert(NamedTuple):
    type: AlertType
    occasion: str
    tenant: Tenant
    data: Mapping[str, object]


class SpendingMonitor:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._raised: set[str] = set()  # spares the database; it is the database that stops repeats

    async def check(self, callers: Sequence[Caller]) -> None:
        async with self._database.read() as tx:
            due = list(_low_balances(await tx.all(tenants, Tenant, tenants.c.low_balance.is_not(None))))
            due += await _budget_thresholds(tx, callers)
        new = [alert for alert in due if alert.occasion not in self._raised]
        new.sort(key=lambda alert: alert.occasion)  # as other workers lock
        for start in range(0, len(new), _AT_ONCE):
            async with throttled_write(self._database) as tx:
                for alert in new[start : start + _AT_ONCE]:
                    await raise_alert(tx, alert.type, alert.occasion, alert.tenant, **alert.data)
        self._raised = {alert.occasion for alert in due}


async def _budget_thresholds(tx: Transaction, callers: Sequence[Caller]) -> list[_DueAlert]:
    day = (await get_calendar(tx)).day_of(tx.now)
    if not (budgets := [budget for budget in budgets_in_use(callers, day) if budget.amount]):
        return []
    percents = (await get_settings(tx)).budget_alert_percents
    owners = {caller.tenant.id: caller.tenant for caller in callers}
    return [
        _threshold(owners[budget.tenant_id], budget, spent, percent)
        for budget, spent in zip(budgets, await spent_of_all(tx, budgets, day), strict=True)
        for percent in percents
        if spent.fraction * 100 >= budget.amount.fraction * percent
    ]


def _threshold(tenant: Tenant, budget: Budget, spent: Amount, percent: int) -> _DueAlert:
    day, month = budget.day.name, budget.day.month.name
    period = {"daily": day, "monthly": month, "total": "total"}[budget.period]
    occasion = f"{budget.owner_id} {period} {budget.amount} {percent:03} {budget.model or ''}".rstrip()
    data = {
        "key_id": budget.key_id,
        "model": budget.model,
        "period": budget.period,
        "day": day,
        "month": month,
    }
    facts = {"percent": percent, "budget": budget.amount, "spent": spent}
    return _DueAlert("budget.threshold", occasion, tenant, {**data, **facts})


def _low_balances(watched: Iterable[Tenant]) -> Iterator[_DueAlert]:
    for tenant in watched:
        cap, left, threshold = tenant.spending_cap, tenant.left_to_spend, tenant.low_balance
        if cap and left is not None and threshold is not None and left <= threshold:
            # Usage leaves the cap alone and a top-up moves it, so each top-up that runs low is one occasion.
            data: dict[str, object] = {"left": left, "low_balance": threshold, "balance": tenant.balance}
            yield _DueAlert("balance.low", f"{tenant.id} {cap}", tenant, data)
