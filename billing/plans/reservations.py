"""How much of a tenant's reserved throughput was used, and whether it was worth its fee."""

from datetime import datetime, timedelta
from typing import Literal

from msgspec import Struct

from billing.accounts.repository import get_tenant
from billing.amounts import Amount
from billing.currencies import rounded
from billing.invoices.months import Month
from billing.invoices.terms import Term, terms_of
from billing.metering.metered import metered_by_tenant
from billing.plans.repository import subscriptions_of
from billing.settings.service import get_settings
from billing.store.transaction import Transaction


class ReservationUse(Struct, frozen=True, rename={"start": "from", "end": "to"}):
    """One month on one plan, as far as it has gone. Cache writes are in none of it: they are paid either way.

    `pay_as_you_go` is what the `used_tokens` would have cost in the default tier, before the plan's discount.
    """

    start: datetime
    end: datetime
    tokens_per_minute: int
    reserved_tokens: int
    used_tokens: int
    overflow_tokens: int
    currency: str
    fee: Amount
    pay_as_you_go: Amount
    cheaper: Literal["reserved", "pay_as_you_go"]


async def reservation_uses(tx: Transaction, tenant_id: str) -> list[ReservationUse]:
    """Of this month and the last, newest first."""
    tenant, zone = await get_tenant(tx, tenant_id), (await get_settings(tx)).zone
    since = Month.containing(tx.now, zone).before(zone).start
    terms = terms_of(await subscriptions_of(tx, tenant.id), zone, tx.now)
    wanted = [one for one in terms if one.plan.reserved_tokens_per_minute and since <= one.start < one.end]
    return [await _use(tx, tenant.id, term) for term in reversed(wanted)]


async def _use(tx: Transaction, tenant_id: str, term: Term) -> ReservationUse:
    plan, end = term.plan, min(term.end, tx.now)
    metered = (await metered_by_tenant(tx, term.start, term.end, tenant_id))[tenant_id]
    usage = [one for one in metered if one.token_class != "cache_write"]
    used = [one for one in usage if one.tier == "reserved"]
    fee = rounded(plan.reservation_fee.fraction * term.share(end), plan.currency)
    otherwise = rounded(Amount.sum(one._replace(tier="default").cost for one in used), plan.currency)
    return ReservationUse(
        start=term.start,
        end=end,
        tokens_per_minute=plan.reserved_tokens_per_minute,
        reserved_tokens=plan.reserved_tokens_per_minute * -((term.start - end) // timedelta(minutes=1)),
        used_tokens=sum(one.tokens for one in used),
        overflow_tokens=sum(one.tokens for one in usage if one.tier in ("default", "priority")),
        currency=plan.currency,
        fee=fee,
        pay_as_you_go=otherwise,
        cheaper="reserved" if fee <= otherwise else "pay_as_you_go",
    )
