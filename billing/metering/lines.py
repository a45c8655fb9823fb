"""One tenant's usage in even buckets of time, down to each meter at each price."""

from collections import Counter
from datetime import datetime, timedelta
from typing import Any, NamedTuple, cast

from billing.amounts import Amount
from billing.metering import repository
from billing.metering.pruned import refuse_if_pruned
from billing.metering.rollups import REQUEST_METER, WIDTH, roll_up, round_down
from billing.prices.repository import get_prices
from billing.store.transaction import Transaction
from billing.tokens import Count, TokenClass, Tokens


class UsageLine(NamedTuple):
    """`meter` is a token class, or "request"."""

    start: datetime
    key_id: str
    model: str
    tier: str
    meter: str
    ttl: str
    quantity: int
    cost: Amount


async def usage_lines(
    tx: Transaction, tenant_id: str, start: datetime, end: datetime, width: timedelta
) -> list[UsageLine]:
    """Buckets narrower than the rollups come from the records. `start` and `end` lie between buckets."""
    sums: Counter[tuple[Any, ...]] = Counter()
    if width < WIDTH:
        async for records in repository.records_created_between(tx, tenant_id, start, end):
            for key, quantity in roll_up(((record, 0) for record in records), width).items():
                sums[key.start, key.price_id, key.meter, key.ttl, key.key_id, key.model, key.tier] += quantity
        await refuse_if_pruned(tx, tenant_id, start, end, param="start_time", instead="ask for wider buckets")
    else:
        for quarter, *line, quantity in await repository.sum_rollups(
            tx, tenant_id=tenant_id, start=start, end=end, dimensions=("key_id", "model", "tier")
        ):
            sums[round_down(quarter, width), *line] += quantity
    prices = await get_prices(tx, {key[1] for key in sums})
    lines = []
    for (bucket, price_id, meter, ttl, key_id, model, tier), quantity in sums.items():
        counts = [] if meter == REQUEST_METER else [Count(cast(TokenClass, meter), ttl, quantity)]
        cost = prices[price_id].rates(tier).cost(Tokens.total(counts))
        lines.append(UsageLine(bucket, key_id, model, tier, meter, ttl, quantity, cost))
    return lines
