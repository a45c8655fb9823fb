"""From what the model did to what the tenant pays."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from billing.accounts.schemas import Caller
from billing.caching.schemas import CacheReport
from billing.metering.schemas import Speculation, Status, Timings, UsageRecord
from billing.prices.schemas import Price
from billing.prices.tiers import Tier
from billing.tokens import Tokens
from gateway.backends.interface import Work
from gateway.errors import ApiError


@dataclass(frozen=True)
class Admission:
    """What is fixed when a request is let in."""

    request_id: str
    route: str
    caller: Caller
    price: Price
    admitted_at: datetime
    tier: Tier = "default"


def usage_record(
    admission: Admission, endings: Sequence[Work | ApiError], timings: Timings, now: datetime
) -> UsageRecord:
    """`endings` has one for each of the request's prompts."""
    works = [ending for ending in endings if isinstance(ending, Work)]
    status: Status = "cancelled" if any(work.aborted for work in works) else "completed"
    if error := next((ending.code for ending in endings if isinstance(ending, ApiError)), None):
        status, works = "failed", []  # our fault, so it costs nothing
    tokens = Tokens.total(count for work in works for count in work.tokens.counts())
    return UsageRecord(
        id=admission.request_id,
        tenant_id=admission.caller.tenant.id,
        key_id=admission.caller.key.id,
        model=admission.price.model,
        route=admission.route,
        status=status,
        tier=admission.tier,
        tokens=tokens,
        estimated=any(work.estimated for work in works),
        price_id=admission.price.id,
        cost=admission.price.rates(admission.tier).cost(tokens),
        currency=admission.price.currency,
        created_at=admission.admitted_at,
        finished_at=now,
        error=error,
        timings=timings,
        cache=None if error else _cache_report(tokens, works),
        speculation=Speculation(
            sum(one.speculation.drafted for one in works), sum(one.speculation.accepted for one in works)
        ),
    )


def _cache_report(tokens: Tokens, works: Sequence[Work]) -> CacheReport:
    """For all prompts together, with the first miss. An upstream tells only what it read."""
    reports = [one.cache_report for one in works if one.cache_report]
    if not reports:
        return CacheReport(tokens.cache_read, tokens.cache_read)
    return CacheReport(
        sum(report.reused_tokens for report in reports),
        sum(report.matched_tokens for report in reports),
        tokens.cache_write,
        next((report.miss for report in reports if report.miss), None),
    )
