"""Checks budgets and balances from time to time and raises alerts, so that recording usage need not."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import func, select

from saltgate.billing.accounts.schemas import Caller, Tenant
from saltgate.billing.accounts.settings import get_calendar, get_settings
from saltgate.billing.accounts.tables import tenants
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.ids import ids_from
from saltgate.billing.core.months import Day
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.metering.budgets import Budget, budgets_in_use, spent_of_all
from saltgate.billing.metering.spending import Total, read_monthly_spending
from saltgate.billing.metering.throttling import throttled_write
from saltgate.billing.outbox.alerts import AlertType, raise_alert
from saltgate.billing.outbox.rules import AlertRule, alert_rules, deliveries, queue_delivery

MOST_OF_A_RULE_A_DAY = 200

_AT_ONCE = 20

_Rules = Mapping[str, Sequence[AlertRule]]  # by tenant


class _DueAlert(NamedTuple):
    """An alert for one of the tenant's rules, or without a `rule` for the operator."""

    type: AlertType
    occasion: str
    tenant: Tenant
    data: Mapping[str, object]
    rule: AlertRule | None

    @property
    def identity(self) -> tuple[str, str]:
        return self.occasion, self.rule.id if self.rule else ""


class SpendingMonitor:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._raised: set[tuple[str, str]] = set()  # spares the database, which is what stops repeats

    async def check(self, callers: Sequence[Caller]) -> None:
        async with self._database.read() as tx:
            due = await _due_alerts(tx, callers)
            self._raised &= {alert.identity for alert in due}
            new = [alert for alert in due if alert.identity not in self._raised]
            new = await _within_bounds(tx, sorted(new, key=lambda alert: alert.identity))  # as others lock
        for start in range(0, len(new), _AT_ONCE):
            async with throttled_write(self._database) as tx:
                for alert in new[start : start + _AT_ONCE]:
                    await _raise(tx, alert)
        self._raised |= {alert.identity for alert in new}


async def _raise(tx: Transaction, alert: _DueAlert) -> None:
    if alert.rule:
        data = {"tenant_name": alert.tenant.name, "currency": alert.tenant.currency, **alert.data}
        await queue_delivery(tx, alert.rule, alert.type, f"{alert.type} {alert.occasion}", data)
    else:
        await raise_alert(tx, alert.type, alert.occasion, alert.tenant, **alert.data)


async def _within_bounds(tx: Transaction, alerts: Iterable[_DueAlert]) -> list[_DueAlert]:
    """Leave for later the alerts of a rule that has had its most for a day."""
    recent, taken = deliveries.c.id >= ids_from("dlv", tx.now - timedelta(days=1)), []
    counts: dict[str, int] = {}
    for alert in alerts:
        if rule := alert.rule:
            if rule.id not in counts:
                query = select(func.count()).where(deliveries.c.rule_id == rule.id, recent)
                counts[rule.id] = await tx.scalar_one(query)
            counts[rule.id] += 1
        if not rule or counts[rule.id] <= MOST_OF_A_RULE_A_DAY:
            taken.append(alert)
    return taken


async def _due_alerts(tx: Transaction, callers: Sequence[Caller]) -> list[_DueAlert]:
    day, rules = (await get_calendar(tx)).day_of(tx.now), defaultdict[str, list[AlertRule]](list)
    for rule in await tx.all(alert_rules, AlertRule):
        rules[rule.tenant_id].append(rule)
    is_watched = tenants.c.low_balance.is_not(None) | tenants.c.id.in_(select(alert_rules.c.tenant_id))
    watched = await tx.all(tenants, Tenant, is_watched)
    return [
        *_low_balances(watched, rules),
        *await _spending_thresholds(tx, watched, rules, day),
        *await _budget_thresholds(tx, callers, rules, day),
    ]


def _low_balances(watched: Iterable[Tenant], rules: _Rules) -> Iterator[_DueAlert]:
    for tenant in watched:
        cap, left = tenant.spending_cap, tenant.left_to_spend
        for rule in (None, *rules.get(tenant.id, ())):
            threshold = (rule or tenant).low_balance
            if cap and left is not None and threshold is not None and left <= threshold:
                # Only a top-up moves the cap, not usage, so each top-up that runs low is one occasion.
                occasion = f"{tenant.id} {cap} {threshold}" if rule else f"{tenant.id} {cap}"
                data = {"left": left, "low_balance": threshold, "balance": tenant.balance}
                yield _DueAlert("balance.low", occasion, tenant, data, rule)


async def _spending_thresholds(
    tx: Transaction, watched: Iterable[Tenant], rules: _Rules, day: Day
) -> list[_DueAlert]:
    wanted = [
        (tenant, rule, amount)
        for tenant in watched
        for rule in rules.get(tenant.id, ())
        for amount in rule.monthly_spending
    ]
    month = day.month.name
    totals = await read_monthly_spending(tx, month=month) if wanted else {}
    return [
        _DueAlert(
            "spending.threshold",
            f"{month} {amount}",
            tenant,
            {"month": month, "threshold": amount, "spent": spent},
            rule,
        )
        for tenant, rule, amount in wanted
        if (spent := totals.get(Total(month, tenant.id), Amount())) >= amount
    ]


async def _budget_thresholds(
    tx: Transaction, callers: Sequence[Caller], rules: _Rules, day: Day
) -> list[_DueAlert]:
    if not (budgets := [budget for budget in budgets_in_use(callers, day) if budget.amount]):
        return []
    percents = (await get_settings(tx)).budget_alert_percents
    owners = {caller.tenant.id: caller.tenant for caller in callers}
    return [
        _budget_threshold(owners[budget.tenant_id], budget, spent, percent, rule)
        for budget, spent in zip(budgets, await spent_of_all(tx, budgets, day), strict=True)
        for rule in (None, *rules.get(budget.tenant_id, ()))
        for percent in (rule.budget_percents if rule else percents)
        if spent.fraction * 100 >= budget.amount.fraction * percent
    ]


def _budget_threshold(
    tenant: Tenant, budget: Budget, spent: Amount, percent: int, rule: AlertRule | None
) -> _DueAlert:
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
    return _DueAlert("budget.threshold", occasion, tenant, {**data, **facts}, rule)
