"""What the cache has done for a tenant and for each of its keys, and which TTL would have been cheapest."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Self

from msgspec import Struct

from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.cache_advice.replay import Replayed, replay
from saltgate.billing.caching.repository import list_uses
from saltgate.billing.caching.schemas import CacheUse
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.clock import QUARTER_HOUR, from_milliseconds, milliseconds, round_down, round_up
from saltgate.billing.core.store.transaction import PageRequest, Transaction
from saltgate.billing.metering.metered import MeteredUsage, cost_over_input, metered_by, total_usage
from saltgate.billing.prices.repository import get_prices
from saltgate.billing.prices.schemas import Price
from saltgate.billing.prices.tokens import Tokens
from saltgate.billing.prices.ttl import ttl_name

MOST_PROMPTS = 10_000
MOST_TOKENS = 50_000_000

_PAGE_SIZE = 200
_USUAL_RANGE = timedelta(days=7)


class UnreadWrites(Struct, frozen=True):
    """Cache writes that nobody has read.

    `tokens` expired or were written again, and cost `premium` more than input. `waiting_tokens` are still
    leased.
    """

    tokens: int
    premium: Amount
    waiting_tokens: int


class TtlComparison(Struct, frozen=True):
    """What the prompts cost, and would have under each TTL. `best_ttl` is null if none beats no cache."""

    prompts: int
    paid: Amount
    without_cache: Amount
    by_ttl: dict[str, Amount]
    best_ttl: str | None


class Advice(Struct, frozen=True):
    """What caching saved against the input price. `hit_rate` is the share of prompt tokens that were read."""

    tokens: Tokens
    hit_rate: float
    read_savings: Amount
    write_premium: Amount
    net_savings: Amount
    unread_writes: UnreadWrites
    replay: TtlComparison


class AdviceReport(Struct, frozen=True, rename={"start": "from", "end": "to"}):
    """Advice for a tenant and, by id, its `keys`. `replayed_from` is when the first replayed prompt came."""

    tenant_id: str
    currency: str
    start: datetime
    end: datetime
    replayed_from: datetime | None
    tenant: Advice
    keys: dict[str, Advice]


@dataclass(frozen=True)
class AdviceInputs:
    """What advice is made from, so that no transaction stays open while it is worked out."""

    tenant_id: str
    currency: str
    start: datetime
    end: datetime
    known_until: datetime
    purged_ms: int
    billed: Mapping[str, list[MeteredUsage]]  # by key
    uses: list[CacheUse]
    prices: Mapping[str, Price]

    @classmethod
    async def gather(
        cls, tx: Transaction, tenant_id: str, start: datetime | None, end: datetime | None
    ) -> Self:
        tenant, (start, end) = await get_tenant(tx, tenant_id), usual_range(tx.now, start, end)
        billed = await metered_by(tx, "key_id", start, end, tenant.id)
        uses = await _latest_uses(tx, tenant.id, start, end)
        prices = await get_prices(tx, {use.price_id for use in uses})
        return cls(
            tenant.id, tenant.currency, start, end, min(end, tx.now), tenant.cache_epoch, billed, uses, prices
        )

    async def advise(self) -> AdviceReport:
        return await asyncio.to_thread(self._report)

    def _report(self) -> AdviceReport:
        replayed = replay(self.uses, self.prices, milliseconds(self.known_until), self.purged_ms)
        keys = {
            key_id: _advice(self.billed.get(key_id, []), [replayed[key_id]])
            for key_id in sorted({*self.billed, *replayed})
        }
        whole = _advice([line for own in self.billed.values() for line in own], list(replayed.values()))
        first = from_milliseconds(self.uses[0].at_ms) if self.uses else None
        return AdviceReport(self.tenant_id, self.currency, self.start, self.end, first, whole, keys)


def usual_range(now: datetime, start: datetime | None, end: datetime | None) -> tuple[datetime, datetime]:
    """The range widened to quarters of an hour. By default it is a week long, and ends now."""
    end = round_up(end) if end else round_down(max(now, start or now)) + QUARTER_HOUR
    return round_down(start or end - _USUAL_RANGE), end


async def _latest_uses(tx: Transaction, tenant_id: str, start: datetime, end: datetime) -> list[CacheUse]:
    uses: list[CacheUse] = []
    cursor, tokens = None, 0
    while len(uses) < MOST_PROMPTS and tokens < MOST_TOKENS:
        page = await list_uses(tx, PageRequest(_PAGE_SIZE, cursor), tenant_id, start, end)
        uses += page.data
        tokens += sum(use.tokens.prompt for use in page.data)
        if not (cursor := page.next_cursor):
            break
    return uses[::-1]


def _advice(billed: Sequence[MeteredUsage], replayed: Sequence[Replayed]) -> Advice:
    saved, premium = -cost_over_input(billed, "cache_read"), cost_over_input(billed, "cache_write")
    tokens = total_usage(billed).tokens
    unread = UnreadWrites(
        sum(one.unread_tokens for one in replayed),
        Amount.sum(one.unread_premium for one in replayed),
        sum(one.waiting_tokens for one in replayed),
    )
    hit_rate = round(tokens.hit_rate, 4)
    return Advice(tokens, hit_rate, saved, premium, saved - premium, unread, _comparison(replayed))


def _comparison(replayed: Sequence[Replayed]) -> TtlComparison:
    by_ttl = {
        ttl_name(ttl): Amount.sum(one.by_ttl.get(ttl, Amount()) for one in replayed)
        for ttl in sorted({ttl for one in replayed for ttl in one.by_ttl})
    }
    without_cache = Amount.sum(one.without_cache for one in replayed)
    best = min((ttl for ttl in by_ttl if by_ttl[ttl] < without_cache), key=by_ttl.__getitem__, default=None)
    paid = Amount.sum(one.paid for one in replayed)
    return TtlComparison(sum(one.prompts for one in replayed), paid, without_cache, by_ttl, best)
