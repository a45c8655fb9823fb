"""Looks at spending from time to time, so that recording usage does not have to."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from billing.accounts.schemas import Caller, Tenant
from billing.accounts.tables import tenants
from billing.alerts.repository import raise_alert
from billing.alerts.schemas import AlertType
from billing.amounts import Amount
from billing.metering.spending import Spending, Total, month_of, read_monthly_spending
from billing.settings.service import get_settings
from billing.store.database import Database


class _Finding(NamedTuple):
    type: AlertType
    occasion: str
    tenant: Tenant
    data: Mapping[str, object]


class _Budget(NamedTuple):
    tenant: Tenant
    key_id: str | None
    amount: Amount


class Watcher:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._raised: set[str] = set()  # spares the database; it is the database that stops repeats

    async def look(self, callers: Iterable[Caller]) -> None:
        budgets = _budgets(callers)
        async with self._database.read() as tx:
            findings = list(_low_balances(await tx.all(tenants, Tenant, tenants.c.low_balance.is_not(None))))
            if budgets:
                month, percents = month_of(tx.now), (await get_settings(tx)).budget_alert_percents
                findings += _thresholds(
                    budgets, await read_monthly_spending(tx, month=month), month, percents
                )
        if new := [finding for finding in findings if finding.occasion not in self._raised]:
            async with self._database.write() as tx:
                for finding in sorted(new, key=lambda finding: finding.occasion):  # as other workers lock
                    await raise_alert(tx, finding.type, finding.occasion, finding.tenant, **finding.data)
        self._raised = {finding.occasion for finding in findings}


def _budgets(callers: Iterable[Caller]) -> dict[str, _Budget]:
    budgets = {}
    for tenant, key in ((caller.tenant, caller.key) for caller in callers):
        for key_id, amount in ((None, tenant.limits.monthly_budget), (key.id, key.limits.monthly_budget)):
            if amount:
                budgets[key_id or tenant.id] = _Budget(tenant, key_id, amount)
    return budgets


def _thresholds(
    budgets: Mapping[str, _Budget], spending: Spending, month: str, percents: Sequence[int]
) -> Iterator[_Finding]:
    for owner_id, (tenant, key_id, budget) in budgets.items():
        spent = spending.get(Total(month, owner_id), Amount())
        for percent in percents:
            if spent.fraction * 100 >= budget.fraction * percent:
                data = {
                    "key_id": key_id,
                    "month": month,
                    "percent": percent,
                    "budget": budget,
                    "spent": spent,
                }
                yield _Finding("budget.threshold", f"{owner_id} {month} {budget} {percent:03}", tenant, data)


def _low_balances(watched: Iterable[Tenant]) -> Iterator[_Finding]:
    for tenant in watched:
        cap, threshold = tenant.spending_cap, tenant.low_balance
        if cap and threshold is not None and (left := cap - tenant.spent) <= threshold:
            # Usage leaves the cap alone and a top-up moves it, so each top-up that runs low is one occasion.
            data: dict[str, object] = {"left": left, "low_balance": threshold, "balance": tenant.balance}
            yield _Finding("balance.low", f"{tenant.id} {cap}", tenant, data)
