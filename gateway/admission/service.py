import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from msgspec.structs import replace

from billing.accounts.schemas import Caller
from billing.amounts import Amount
from billing.catalog import Catalog
from billing.metering.schemas import Posting, UsageRecord
from billing.metering.spending import Spending, month_of
from gateway.admission import operations as op
from gateway.admission import refusals
from gateway.admission.counters import Counters, raise_to
from gateway.admission.link import Link
from gateway.admission.operations import Hold, Verdict, to_digits

# Rebuilding the store takes a moment, which a new request sits out. A running one has more to lose.
_PAUSES_TO_ADMIT = (0.05, 0.1, 0.2)
_PAUSES_TO_GROW = (0.25,) * 40
# If there was room for this many like it a moment ago, a reply need not wait until its hold is released.
_AMPLE_REQUESTS = 100
_VERDICT_GOOD_MS = 250


@dataclass(frozen=True)
class Demand:
    """`amount` and `tokens` are held. Of the token rates, only `tokens_needed` must be free."""

    amount: Amount
    tokens: int
    tokens_needed: int


class Ticket:
    """What one admitted request holds. It ends with `settle` or `release`."""

    def __init__(self, link: Link, catalog: Catalog, own: Counters, hold: Hold, verdict: Verdict) -> None:
        self.headers = refusals.rate_headers(hold, verdict)
        self._link = link
        self._catalog = catalog
        self._counters = own
        self._hold = self._admitted = hold
        self._verdict = verdict
        self._counted_tokens = self._counted_prompt = 0

    @property
    def room(self) -> Amount | None:
        """The most that could have been held at admission, if there is a most."""
        return min(refusals.rooms(self._admitted, self._verdict).values(), default=None)

    async def grow(self, amount: Amount) -> None:
        """Hold `amount` instead, under the limits as they are now, or raise `ApiError`."""
        caps = Counters.of(self._catalog.latest(self._counters.caller), self._counters.month).caps
        if not caps:
            return
        grown = replace(self._hold, amount=to_digits(amount), caps=caps)
        verdict = await _ask(self._link, op.Grow(grown), _PAUSES_TO_GROW)
        if verdict.decision != "granted":
            raise refusals.money_refusal(grown, verdict) or refusals.limits_unavailable()
        self._hold = grown

    def count_prompt(self, uncached_tokens: int) -> None:
        """Put the real number in place of the one that was held."""
        if self._hold.token_rates:
            self._counted_prompt = uncached_tokens
            self._count_up_to(uncached_tokens)
            self._hold = replace(self._hold, tokens=0)
            self._link.send(op.Amend(self._hold))

    def count_output(self, tokens_so_far: int) -> None:
        self._count_up_to(self._counted_prompt + tokens_so_far)

    async def settle(self, record: UsageRecord, *, is_posted: bool) -> None:
        """Posting a record releases its hold. While it is in the spool, its cost stays held."""
        # An upstream does not say what it did for a prompt that was abandoned, so all of it counts.
        is_abandoned = record.status == "cancelled" and not record.tokens.prompt
        self._count_up_to(self._hold.tokens if is_abandoned else record.tokens.rate_limited)
        if not is_posted:
            self._link.send(op.Amend(replace(self._hold, amount=to_digits(record.cost), slots=[], tokens=0)))
        if self._may_be_near_a_limit():
            await self._link.flush()  # the client's next request may go to another worker

    def release(self) -> None:
        self._link.send(op.Release(self._hold.id))

    def _may_be_near_a_limit(self) -> bool:
        hold, verdict = self._admitted, self._verdict
        if self._link.now_ms() - hold.admitted_ms > _VERDICT_GOOD_MS or self._hold.amount != hold.amount:
            return True
        rooms = (
            *(
                (int(cap.limit) - int(used), int(hold.amount))
                for cap, used in zip(hold.caps, verdict.committed, strict=True)
            ),
            *((slot.limit - used, 1) for slot, used in zip(hold.slots, verdict.running, strict=True)),
            *(
                (rate.limit - one.used, self._counted_tokens)
                for rate, one in zip(hold.token_rates, verdict.tokens, strict=True)
            ),
        )
        return any(room < size * _AMPLE_REQUESTS for room, size in rooms)

    def _count_up_to(self, tokens: int) -> None:
        if tokens > self._counted_tokens:
            for rate in self._hold.token_rates:
                self._link.send(op.Count(rate.name, tokens - self._counted_tokens, self._link.now_ms()))
            self._counted_tokens = tokens


class Admitter:
    def __init__(self, link: Link, catalog: Catalog) -> None:
        self._link = link
        self._catalog = catalog
        self._counters: dict[str, Counters] = {}  # by key

    async def admit(self, request_id: str, caller: Caller, at: datetime, demand: Demand) -> Ticket:
        """All limits in one step. A refusal raises `ApiError`, and has used up none of them."""
        own, month = self._counters.get(caller.key.id), month_of(at)
        if own is None or not own.are_for(caller, month):
            own = self._counters[caller.key.id] = Counters.of(caller, month)
        hold = own.hold(request_id, at, demand.amount, demand.tokens)
        verdict = await _ask(self._link, op.Admit(hold, demand.tokens_needed), _PAUSES_TO_ADMIT)
        if verdict.decision != "granted" and self._link.is_behind and await self._link.flush():
            verdict = await _ask(self._link, op.Admit(hold, demand.tokens_needed), _PAUSES_TO_ADMIT)
        if verdict.decision != "granted":
            raise refusals.refusal(hold, verdict, demand.tokens_needed)
        return Ticket(self._link, self._catalog, own, hold, verdict)

    async def claim(self, request_id: str, name: str) -> bool:
        """Take `name` for one request, unless another has it. It is a slot with a limit of one."""
        hold = Hold(
            id=_claim_id(request_id), admitted_ms=self._link.now_ms(), slots=[op.Quota(f"claim:{name}", 1)]
        )
        return (await _ask(self._link, op.Admit(hold, 0), _PAUSES_TO_ADMIT)).decision == "granted"

    async def unclaim(self, request_id: str) -> None:
        self._link.send(op.Release(_claim_id(request_id)))
        await self._link.flush()

    def release_posted(self, postings: Sequence[Posting], spending: Spending) -> None:
        self._link.send(raise_to(spending))
        for posting in postings:
            self._link.send(op.Release(posting.record.id))
            if posting.receipt:
                self._link.send(op.Release(_claim_id(posting.record.id)))


async def _ask(link: Link, question: op.Admit | op.Grow, pauses: Sequence[float]) -> Verdict:
    remaining = iter(pauses)
    while (verdict := await link.ask(question)).decision == "closed":
        if (pause := next(remaining, None)) is None:
            raise refusals.limits_unavailable()
        await asyncio.sleep(pause)
    return verdict


def _claim_id(request_id: str) -> str:
    return f"{request_id}/claim"
