"""From a caller's limits to the store's counters. Each is named `<what>:<id of the tenant or key>`."""

from collections.abc import Iterator
from datetime import datetime

from billing.accounts.limits import Limits
from billing.accounts.schemas import Caller
from billing.amounts import Amount
from billing.metering.schemas import UsageRecord
from billing.metering.spending import ALL_TIME, Spending, Total, month_of
from gateway.admission.link import milliseconds
from gateway.admission.operations import Cap, Count, Hold, Quota, Raise, to_digits

CREDIT = "credit"


def hold_for(request_id: str, caller: Caller, admitted_at: datetime, amount: Amount, tokens: int) -> Hold:
    return Hold(
        id=request_id,
        admitted_ms=milliseconds(admitted_at),
        amount=to_digits(amount),
        caps=caps_of(caller, admitted_at),
        slots=_quotas(caller, "concurrent_requests"),
        request_rates=_quotas(caller, "requests_per_minute"),
        tokens=tokens,
        token_rates=_quotas(caller, "tokens_per_minute"),
    )


def caps_of(caller: Caller, admitted_at: datetime) -> list[Cap]:
    limits = {Total(ALL_TIME, caller.tenant.id): caller.tenant.spending_cap}
    for owner_id, own in _owners(caller):
        limits[Total(month_of(admitted_at), owner_id)] = own.monthly_budget
    return [Cap(_cap_name(total), to_digits(limit)) for total, limit in limits.items() if limit is not None]


def raise_to(spending: Spending) -> Raise:
    return Raise({_cap_name(total): to_digits(spent) for total, spent in spending.items()})


def has_rates(caller: Caller) -> bool:
    return any(limits.requests_per_minute or limits.tokens_per_minute for _, limits in _owners(caller))


def counts_of(record: UsageRecord, caller: Caller) -> Iterator[Count]:
    """What a finished request added to the rates."""
    for rate in _quotas(caller, "requests_per_minute"):
        yield Count(rate.name, 1, milliseconds(record.created_at))
    for rate in _quotas(caller, "tokens_per_minute"):
        yield Count(rate.name, record.tokens.rate_limited, milliseconds(record.finished_at))


def owner_noun(name: str) -> str:
    return "key" if ":key_" in name else "tenant"


def _quotas(caller: Caller, kind: str) -> list[Quota]:
    return [
        Quota(f"{kind}:{owner_id}", limit)
        for owner_id, own in _owners(caller)
        if (limit := getattr(own, kind))
    ]


def _owners(caller: Caller) -> tuple[tuple[str, Limits], ...]:
    return (caller.tenant.id, caller.tenant.limits), (caller.key.id, caller.key.limits)


def _cap_name(total: Total) -> str:
    return f"{total.month or CREDIT}:{total.owner_id}"
