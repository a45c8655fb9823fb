"""Turns a caller's limits into the store's counters. Each is named `<what>:<id of the tenant or key>`."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Self

from saltgate.billing.accounts.limits import Limits
from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.accounts.schemas import Caller
from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.clock import milliseconds
from saltgate.billing.core.months import Month
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.metering.schemas import UsageRecord
from saltgate.billing.metering.spending import ALL_TIME, Spending, Total, read_monthly_spending
from saltgate.gateway.admission.operations import AddToRate, Cap, Hold, Quota, RaiseTotals, to_digits

_CREDIT = "credit"
_NO_LIMIT = 10**12


@dataclass(frozen=True)
class Counters:
    """The counters of one key's requests in one month. `running` limits nothing, and only counts."""

    caller: Caller
    month: Month
    running: Quota
    caps: list[Cap]
    slots: list[Quota]
    request_rates: list[Quota]
    token_rates: list[Quota]

    @classmethod
    def of(cls, caller: Caller, month: Month) -> Self:
        caps = [Cap(_cap_name(total), to_digits(limit)) for total, limit in _caps(caller, month.name).items()]
        kinds = ("concurrent_requests", "requests_per_minute", "tokens_per_minute")
        running = Quota(running_name(caller.tenant.id, month.name), _NO_LIMIT)
        return cls(caller, month, running, caps, *(_quotas(caller, kind) for kind in kinds))

    def are_for(self, caller: Caller, month: Month) -> bool:
        return self.caller.key is caller.key and self.caller.tenant is caller.tenant and self.month == month

    def hold(self, request_id: str, admitted_at: datetime, amount: Amount, tokens: int) -> Hold:
        return Hold(
            id=request_id,
            admitted_ms=milliseconds(admitted_at),
            amount=to_digits(amount),
            caps=self.caps,
            slots=[self.running, *self.slots],
            request_rates=self.request_rates,
            tokens=tokens,
            token_rates=self.token_rates,
        )


async def unspent(tx: Transaction, caller: Caller) -> Amount:
    """The least that any of the caller's caps has left, not counting what is held."""
    month = (await get_calendar(tx)).month_of(tx.now).name
    spent = {Total(ALL_TIME, caller.tenant.id): (await get_tenant(tx, caller.tenant.id)).spent}
    for owner_id, _ in _owners(caller):
        spent |= await read_monthly_spending(tx, month=month, owner_id=owner_id)
    left = (limit - spent.get(total, Amount()) for total, limit in _caps(caller, month).items())
    return min(left, default=Amount())


def raise_to(spending: Spending) -> RaiseTotals:
    return RaiseTotals({_cap_name(total): to_digits(spent) for total, spent in spending.items()})


def running_name(tenant_id: str, month: str) -> str:
    return f"running:{month}:{tenant_id}"


def is_credit(cap_name: str) -> bool:
    return cap_name.startswith(_CREDIT)


def reserved_rate(caller: Caller) -> Quota:
    return Quota(f"reserved:{caller.tenant.id}", caller.tenant.reserved_tokens_per_minute)


def has_rates(caller: Caller) -> bool:
    rates = (limits.requests_per_minute or limits.tokens_per_minute for _, limits in _owners(caller))
    return any(rates) or bool(caller.tenant.reserved_tokens_per_minute)


def counts_of(record: UsageRecord, caller: Caller) -> Iterator[AddToRate]:
    """What a finished request added to the rates."""
    if record.tier == "batch":
        return
    if record.tier == "reserved":
        yield AddToRate(reserved_rate(caller).name, record.tokens.unwritten, milliseconds(record.finished_at))
    for rate in _quotas(caller, "requests_per_minute"):
        yield AddToRate(rate.name, 1, milliseconds(record.created_at))
    for rate in _quotas(caller, "tokens_per_minute"):
        yield AddToRate(rate.name, record.tokens.rate_limited, milliseconds(record.finished_at))


def owner_noun(name: str) -> str:
    return "key" if ":key_" in name else "tenant"


def _caps(caller: Caller, month: str) -> dict[Total, Amount]:
    limits = {Total(ALL_TIME, caller.tenant.id): caller.tenant.spending_cap}
    limits |= {Total(month, owner_id): own.monthly_budget for owner_id, own in _owners(caller)}
    return {total: limit for total, limit in limits.items() if limit is not None}


def _quotas(caller: Caller, kind: str) -> list[Quota]:
    return [
        Quota(f"{kind}:{owner_id}", limit)
        for owner_id, own in _owners(caller)
        if (limit := getattr(own, kind))
    ]


def _owners(caller: Caller) -> tuple[tuple[str, Limits], ...]:
    return (caller.tenant.id, caller.tenant.limits), (caller.key.id, caller.key.limits)


def _cap_name(total: Total) -> str:
    return f"budget:{total.month}:{total.owner_id}" if total.month else f"{_CREDIT}:{total.owner_id}"
