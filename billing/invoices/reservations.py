"""How much of a tenant's reserved throughput was used, and whether it was worth its fee."""

from datetime import datetime, timedelta
from typing import Literal

from msgspec import Struct

from saltgate.billing.accounts.plans import subscriptions_of
from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import rounded
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices.terms import Term, terms_of
from saltgate.billing.metering.metered import metered_by
from saltgate.billing.prices.meters import METERS


class ReservationUse(Struct, frozen=True, rename={"start": "from", "end": "to"}):
    """A reservation's use in one month on one plan so far. Cache writes are left out: they are always paid.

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
    """The use of a tenant's reservations in this month and the last, newest first."""
    tenant, calendar = await get_tenant(tx, tenant_id), await get_calendar(tx)
    since = calendar.month_before(calendar.month_of(tx.now)).start
    terms = terms_of(await subscriptions_of(tx, tenant.id), calendar, tx.now)
    wanted = [one for one in terms if one.plan.reserved_tokens_per_minute and since <= one.start < one.end]
    return [await _use(tx, tenant.id, term) for term in reversed(wanted)]


async def _use(tx: Transaction, tenant_id: str, term: Term) -> ReservationUse:
    plan, end = term.plan, min(term.end, tx.now)
    metered = (await metered_by(tx, "tenant_id", term.start, term.end, tenant_id))[tenant_id]
    usage = [one for one in metered if METERS[one.meter].is_reservable]
    used = [one for one in usage if one.tier == "reserved"]
    fee = rounded(plan.reservation_fee.fraction * term.share(end), plan.currency)
    otherwise = rounded(Amount.sum(one._replace(tier="default").cost for one in used), plan.currency)
    return ReservationUse(
        start=term.start,
        end=end,
        tokens_per_minute=plan.reserved_tokens_per_minute,
        reserved_tokens=plan.reserved_tokens_per_minute * -((term.start - end) // timedelta(minutes=1)),
        used_tokens=sum(one.quantity for one in used),
        overflow_tokens=sum(one.quantity for one in usage if one.tier in ("default", "priority")),
        currency=plan.currency,
        fee=fee,
        pay_as_you_go=otherwise,
        cheaper="reserved" if fee <= otherwise else "pay_as_you_go",
    )
