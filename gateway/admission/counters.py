"""Turns a caller's limits into the store's counters.

A rate or slot is named `<kind>:<id of the tenant or key>`, with `:<model>` if it is for one model. The kinds
are short, because Redis hashes and copies a name each time that it is used.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from saltgate.billing.accounts.limits import ModelLimits
from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.accounts.schemas import Caller
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.clock import milliseconds
from saltgate.billing.core.months import Day
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.metering.budgets import Budget, budgets_on, spent_of_one_caller, totals_to_open
from saltgate.billing.metering.end_user_budgets.schemas import BudgetPolicy
from saltgate.billing.metering.schemas import UsageRecord
from saltgate.billing.metering.spending import ALL_TIME, AnyTotal, BudgetTotal, EndUserTotal, Spending, Total
from saltgate.billing.prices.tiers import Tier
from saltgate.gateway.admission import operations as op
from saltgate.gateway.admission.operations import AddToRate, Cap, Hold, Quota, to_digits

_CREDIT = "credit"
_NO_LIMIT = 10**12
_KINDS = {"concurrent_requests": "slots", "requests_per_minute": "rpm", "tokens_per_minute": "tpm"}


@dataclass(frozen=True)
class Counters:
    """The counters of one key's requests to one model on one day. `running` limits nothing, and only counts.

    `budgets` are by the names of their caps. The store must have `totals` before it can check those.
    """

    caller: Caller
    model: str
    day: Day
    running: Quota
    budgets: dict[str, Budget]
    totals: set[BudgetTotal]
    caps: list[Cap]
    slots: list[Quota]
    request_rates: list[Quota]
    token_rates: list[Quota]

    @classmethod
    def of(cls, caller: Caller, model: str, day: Day) -> Self:
        running = Quota(running_name(caller.tenant.id, day.month.name), _NO_LIMIT)
        budgets = {_cap_name(budget.total): budget for budget in budgets_on(model, caller, day)}
        limits = {_cap_name(Total(ALL_TIME, caller.tenant.id)): caller.tenant.spending_cap}
        limits |= {name: budget.cap for name, budget in budgets.items()}
        caps = [Cap(name, to_digits(limit)) for name, limit in limits.items() if limit is not None]
        quotas = (_quotas(caller, model, kind) for kind in _KINDS)
        return cls(caller, model, day, running, budgets, totals_to_open(budgets.values()), caps, *quotas)

    def with_budget_on_demand(self, name: str, generation: int, budget: Budget) -> Self:
        cap = Cap(name, to_digits(budget.cap), generation)
        return replace(self, budgets=self.budgets | {name: budget}, caps=[*self.caps, cap])

    def are_for(self, caller: Caller, day: Day) -> bool:
        return self.caller.key is caller.key and self.caller.tenant is caller.tenant and self.day == day

    def hold(self, request_id: str, admitted_ms: int, tier: Tier, amount: Amount, tokens: int) -> Hold:
        caps = self.caps
        if not amount:  # it fits any cap, but reserved tokens are not for a tenant that owes their fee
            caps = [cap for cap in caps if tier == "reserved" and is_credit(cap.name)]
        is_awaited = tier != "batch"  # a batch takes no rate or slot from those who wait for a reply
        return Hold(
            id=request_id,
            admitted_ms=admitted_ms,
            amount=to_digits(amount),
            caps=caps,
            slots=[self.running, *self.slots] if is_awaited else [self.running],
            request_rates=self.request_rates if is_awaited else [],
            tokens=tokens,
            token_rates=self.token_rates if is_awaited else [],
        )


async def unspent(tx: Transaction, caller: Caller, budgets: Sequence[Budget]) -> Amount:
    """The least that the caller's credit or any of its `budgets` has left, not counting what is held."""
    spent = await spent_of_one_caller(tx, budgets)
    left = [budget.amount - used for budget, used in zip(budgets, spent, strict=True)]
    if (cap := caller.tenant.spending_cap) is not None:
        left.append(cap - (await get_tenant(tx, caller.tenant.id)).spent)
    return min(left, default=Amount())


def raise_to(spending: Spending, policies: Mapping[str, BudgetPolicy] | None = None) -> op.RaiseTotals:
    """Raises the store's totals. It hears of end users only where their tenant is among the `policies`."""
    kept, on_demand = {}, {}
    for total, spent in spending.items():
        if not isinstance(total, EndUserTotal):
            if spent:
                kept[_cap_name(total)] = to_digits(spent)
        elif policies and (policy := policies.get(total.tenant_id)):
            on_demand[end_user_cap_name(policy, total.month, total.end_user)] = to_digits(spent)
    return op.RaiseTotals(kept, on_demand)


def end_user_cap_name(policy: BudgetPolicy, month: str, end_user: str) -> str:
    return f"end_user:{month}:{policy.pseudonym(end_user)}"


def forget(totals: Iterable[AnyTotal]) -> op.ForgetTotals:
    return op.ForgetTotals([_cap_name(total) for total in totals])


def running_name(tenant_id: str, month: str) -> str:
    return f"running:{month}:{tenant_id}"


def is_credit(cap_name: str) -> bool:
    return cap_name.startswith(_CREDIT)


def reserved_rate(caller: Caller) -> Quota:
    return Quota(f"reserved:{caller.tenant.id}", caller.tenant.reserved_tokens_per_minute)


def has_rates(caller: Caller) -> bool:
    owners = caller.tenant.limits, caller.key.limits
    everything = (one for limits in owners for one in (limits, *(limits.models or {}).values()))
    rates = (limits.requests_per_minute or limits.tokens_per_minute for limits in everything)
    return any(rates) or bool(caller.tenant.reserved_tokens_per_minute)


def counts_of(record: UsageRecord, caller: Caller) -> Iterator[AddToRate]:
    """What a finished request added to the rates."""
    if record.tier == "batch":
        return
    if record.tier == "reserved":
        yield AddToRate(reserved_rate(caller).name, record.tokens.unwritten, milliseconds(record.finished_at))
    for rate in _quotas(caller, record.model, "requests_per_minute"):
        yield AddToRate(rate.name, 1, milliseconds(record.created_at))
    for rate in _quotas(caller, record.model, "tokens_per_minute"):
        yield AddToRate(rate.name, record.tokens.rate_limited, milliseconds(record.finished_at))


def scope_of(quota: Quota) -> tuple[str, str | None]:
    """Whether a rate or slot is a "key"'s or a "tenant"'s, and its model if it has one."""
    _, owner_id, *model = quota.name.split(":", 2)
    return "key" if owner_id.startswith("key_") else "tenant", model[0] if model else None


def _quotas(caller: Caller, model: str, kind: str) -> list[Quota]:
    scopes: dict[str, ModelLimits] = {}
    for owner in caller.tenant, caller.key:
        scopes[owner.id] = owner.limits
        scopes[f"{owner.id}:{model}"] = owner.limits.on(model)
    limits = ((scope, getattr(own, kind)) for scope, own in scopes.items())
    return [Quota(f"{_KINDS[kind]}:{scope}", limit) for scope, limit in limits if limit]


def _cap_name(total: AnyTotal) -> str:
    assert not isinstance(total, EndUserTotal), "its name needs its tenant's secret"
    if isinstance(total, BudgetTotal):
        span = f"{milliseconds(total.starts_at)}-{milliseconds(total.ends_at)}"
        return f"budget:{span}:{total.owner_id}:{total.model}"
    return f"budget:{total.month}:{total.owner_id}" if total.month else f"{_CREDIT}:{total.owner_id}"
