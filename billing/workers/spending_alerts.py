"""Checks budgets and balances from time to time and raises alerts, so that recording usage need not."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from saltgate.billing.accounts.schemas import Caller, Tenant
from saltgate.billing.accounts.settings import get_calendar, get_settings
from saltgate.billing.accounts.tables import tenants
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.store.database import Database
from saltgate.billing.metering.spending import Spending, Total, read_monthly_spending
from saltgate.billing.metering.throttling import throttled_write
from saltgate.billing.outbox.alerts import AlertType, raise_alert

_AT_ONCE = 20


class _DueAlert(NamedTuple):
    type: AlertType
    occasion: str
    tenant: Tenant
    data: Mapping[str, object]


class _Budget(NamedTuple):
    tenant: Tenant
    key_id: str | None
    amount: Amount


class SpendingMonitor:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._raised: set[str] = set()  # spares the database; it is the database that stops repeats

    async def check(self, callers: Iterable[Caller]) -> None:
        budgets = _budgets(callers)
        async with self._database.read() as tx:
            due = list(_low_balances(await tx.all(tenants, Tenant, tenants.c.low_balance.is_not(None))))
            if budgets:
                month = (await get_calendar(tx)).month_of(tx.now).name
                percents = (await get_settings(tx)).budget_alert_percents
                due += _thresholds(budgets, await read_monthly_spending(tx, month=month), month, percents)
        new = [alert for alert in due if alert.occasion not in self._raised]
        new.sort(key=lambda alert: alert.occasion)  # as other workers lock
        for start in range(0, len(new), _AT_ONCE):
            async with throttled_write(self._database) as tx:
                for alert in new[start : start + _AT_ONCE]:
                    await raise_alert(tx, alert.type, alert.occasion, alert.tenant, **alert.data)
        self._raised = {alert.occasion for alert in due}


def _budgets(callers: Iterable[Caller]) -> dict[str, _Budget]:
    budgets = {}
    for tenant, key in ((caller.tenant, caller.key) for caller in callers):
        for key_id, amount in ((None, tenant.limits.monthly_budget), (key.id, key.limits.monthly_budget)):
            if amount:
                budgets[key_id or tenant.id] = _Budget(tenant, key_id, amount)
    return budgets


def _thresholds(
    budgets: Mapping[str, _Budget], spending: Spending, month: str, percents: Sequence[int]
) -> Iterator[_DueAlert]:
    for owner_id, (tenant, key_id, budget) in budgets.items():
        spent = spending.get(Total(month, owner_id), Amount())
        facts = {"budget": budget, "spent": spent}
        for percent in percents:
            if spent.fraction * 100 >= budget.fraction * percent:
                data = {"key_id": key_id, "month": month, "percent": percent, **facts}
                yield _DueAlert("budget.threshold", f"{owner_id} {month} {budget} {percent:03}", tenant, data)


def _low_balances(watched: Iterable[Tenant]) -> Iterator[_DueAlert]:
    for tenant in watched:
        cap, left, threshold = tenant.spending_cap, tenant.left_to_spend, tenant.low_balance
        if cap and left is not None and threshold is not None and left <= threshold:
            # Usage leaves the cap alone and a top-up moves it, so each top-up that runs low is one occasion.
            data: dict[str, object] = {"left": left, "low_balance": threshold, "balance": tenant.balance}
            yield _DueAlert("balance.low", f"{tenant.id} {cap}", tenant, data)
