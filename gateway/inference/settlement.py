"""From what the engine did to what the tenant pays."""

from dataclasses import dataclass
from datetime import datetime

from billing.accounts.schemas import Caller
from billing.metering.schemas import Status, UsageRecord
from billing.prices.schemas import Price
from billing.tokens import Tokens
from engine.messages import Failed, Finished


@dataclass(frozen=True)
class Admission:
    """What is fixed when a request is let in."""

    request_id: str
    route: str
    caller: Caller
    price: Price
    admitted_at: datetime


def usage_record(admission: Admission, endings: list[Finished | Failed], now: datetime) -> UsageRecord:
    """`endings` has the last event of each of the request's prompts."""
    status, tokens = _classify(endings)
    return UsageRecord(
        id=admission.request_id,
        tenant_id=admission.caller.tenant_id,
        key_id=admission.caller.key_id,
        model=admission.price.model,
        route=admission.route,
        status=status,
        tokens=tokens,
        price_id=admission.price.id,
        cost=admission.price.per_million.cost(tokens),
        currency=admission.price.currency,
        created_at=admission.admitted_at,
        finished_at=now,
    )


def _classify(endings: list[Finished | Failed]) -> tuple[Status, Tokens]:
    finished = [ending for ending in endings if isinstance(ending, Finished)]
    if len(finished) < len(endings):
        return "failed", Tokens()  # our fault, so it costs nothing
    tokens = Tokens(
        uncached=sum(ending.computed_prompt_tokens for ending in finished),
        cache_read=sum(ending.reused_tokens for ending in finished),
        output=sum(ending.output_tokens for ending in finished),
    )
    return "cancelled" if any(ending.aborted for ending in finished) else "completed", tokens
