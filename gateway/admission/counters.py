"""From a caller's limits to the store's counters. Each is named `<what>:<id of the tenant or key>`."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Self

from billing.accounts.limits import Limits
from billing.accounts.repository import get_tenant
from billing.accounts.schemas import Caller
from billing.amounts import Amount
from billing.clock import milliseconds
from billing.metering.schemas import UsageRecord
from billing.metering.spending import ALL_TIME, Spending, Total, month_of, read_monthly_spending
from billing.store.transaction import Transaction
from gateway.admission.operations import Cap, Count, Hold, Quota, Raise, to_digits

CREDIT = "credit"


@dataclass(frozen=True)
class Counters:
    """Those that one key's requests count in, in one month."""

    caller: Caller
    month: str
    caps: list[Cap]
    slots: list[Quota]
    request_rates: list[Quota]
    token_rates: list[Quota]

    @classmethod
    def of(cls, caller: Caller, month: str) -> Self:
        caps = [Cap(_cap_name(total), to_digits(limit)) for total, limit in _caps(caller, month).items()]
        kinds = ("concurrent_requests", "requests_per_minute", "tokens_per_minute")
        return cls(caller, month, caps, *(_quotas(caller, kind) for kind in kinds))

    def are_for(self, caller: Caller, month: str) -> bool:
        return self.caller.key is caller.key and self.caller.tenant is caller.tenant and self.month == month

    def hold(self, request_id: str, admitted_at: datetime, amount: Amount, tokens: int) -> Hold:
        return Hold(
            id=request_id,
            admitted_ms=milliseconds(admitted_at),
            amount=to_digits(amount),
            caps=self.caps,
            slots=self.slots,
            request_rates=self.request_rates,
            tokens=tokens,
            token_rates=self.token_rates,
        )


async def unspent(tx: Transaction, caller: Caller) -> Amount:
    """The least that any of its caps has left, whatever is held."""
    month = month_of(tx.now)
    spent = {Total(ALL_TIME, caller.tenant.id): (await get_tenant(tx, caller.tenant.id)).spent}
    for owner_id, _ in _owners(caller):
        spent |= await read_monthly_spending(tx, month=month, owner_id=owner_id)
    left = (limit - spent.get(total, Amount()) for total, limit in _caps(caller, month).items())
    return min(left, default=Amount())


def raise_to(spending: Spending) -> Raise:
    return Raise({_cap_name(total): to_digits(spent) for total, spent in spending.items()})


def reserved_rate(caller: Caller) -> Quota:
    return Quota(f"reserved:{caller.tenant.id}", caller.tenant.reserved_tokens_per_minute)


def has_rates(caller: Caller) -> bool:
    rates = (limits.requests_per_minute or limits.tokens_per_minute for _, limits in _owners(caller))
    return any(rates) or bool(caller.tenant.reserved_tokens_per_minute)


def counts_of(record: UsageRecord, caller: Caller) -> Iterator[Count]:
    """What a finished request added to the rates."""
    if record.tier == "batch":
        return
    if record.tier == "reserved":
        yield Count(reserved_rate(caller).name, record.tokens.unwritten, milliseconds(record.finished_at))
    for rate in _quotas(caller, "requests_per_minute"):
        yield Count(rate.name, 1, milliseconds(record.created_at))
    for rate in _quotas(caller, "tokens_per_minute"):
        yield Count(rate.name, record.tokens.rate_limited, milliseconds(record.finished_at))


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
    return f"{total.month or CREDIT}:{total.owner_id}"
