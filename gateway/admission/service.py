import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from msgspec.structs import replace

from billing.accounts.schemas import Caller
from billing.amounts import Amount
from billing.catalog import Catalog
from billing.metering.schemas import Posting, UsageRecord
from billing.metering.spending import Spending
from gateway.admission import counters, refusals
from gateway.admission import operations as op
from gateway.admission.link import Link
from gateway.admission.operations import Hold, Verdict, to_digits

# Rebuilding the store takes a moment, which a new request sits out. A running one has more to lose.
_PAUSES_TO_ADMIT = (0.05, 0.1, 0.2)
_PAUSES_TO_GROW = (0.25,) * 40


@dataclass(frozen=True)
class Demand:
    """`amount` and `tokens` are held. Of the token rates, only `tokens_needed` must be free."""

    amount: Amount
    tokens: int
    tokens_needed: int


class Ticket:
    """What one admitted request holds. It ends with `settle` or `release`."""

    def __init__(
        self, link: Link, catalog: Catalog, caller: Caller, at: datetime, hold: Hold, verdict: Verdict
    ) -> None:
        self.headers = refusals.rate_headers(hold, verdict)
        self._link = link
        self._catalog = catalog
        self._caller = caller
        self._admitted_at = at
        self._hold = hold
        self._counted_tokens = 0

    async def grow(self, amount: Amount) -> None:
        """Hold `amount` instead, under the limits as they are now, or raise `ApiError`."""
        caps = counters.caps_of(self._catalog.latest(self._caller), self._admitted_at)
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
            self._count_up_to(uncached_tokens)
            self._hold = replace(self._hold, tokens=0)
            self._link.send(op.Amend(self._hold))

    async def settle(self, record: UsageRecord, spending: Spending | None) -> None:
        """Without `spending`, the record is in the spool, and its cost stays held until it is replayed."""
        self._count_up_to(record.tokens.rate_limited)
        if spending is None:
            self._link.send(op.Amend(replace(self._hold, amount=to_digits(record.cost), slots=[], tokens=0)))
        else:
            self._link.send(counters.raise_to(spending))
            self.release()
        if self._hold.caps or self._hold.slots or self._hold.token_rates:
            await self._link.flush()  # the client's next request may go to another worker

    def release(self) -> None:
        self._link.send(op.Release(self._hold.id))

    def _count_up_to(self, tokens: int) -> None:
        if tokens > self._counted_tokens:
            for rate in self._hold.token_rates:
                self._link.send(op.Count(rate.name, tokens - self._counted_tokens, self._link.now_ms()))
            self._counted_tokens = tokens


class Admitter:
    def __init__(self, link: Link, catalog: Catalog) -> None:
        self._link = link
        self._catalog = catalog

    async def admit(self, request_id: str, caller: Caller, at: datetime, demand: Demand) -> Ticket:
        """All limits in one step. A refusal raises `ApiError`, and has used up none of them."""
        hold = counters.hold_for(request_id, caller, at, demand.amount, demand.tokens)
        verdict = await _ask(self._link, op.Admit(hold, demand.tokens_needed), _PAUSES_TO_ADMIT)
        if verdict.decision != "granted":
            raise refusals.refusal(hold, verdict, demand.tokens_needed)
        return Ticket(self._link, self._catalog, caller, at, hold, verdict)

    async def claim(self, request_id: str, name: str) -> bool:
        """Take `name` for one request, unless another has it. It is a slot with a limit of one."""
        hold = Hold(
            id=_claim_id(request_id), admitted_ms=self._link.now_ms(), slots=[op.Quota(f"claim:{name}", 1)]
        )
        return (await _ask(self._link, op.Admit(hold, 0), _PAUSES_TO_ADMIT)).decision == "granted"

    async def unclaim(self, request_id: str) -> None:
        self._link.send(op.Release(_claim_id(request_id)))
        await self._link.flush()

    def release_replayed(self, postings: Sequence[Posting], spending: Spending) -> None:
        self._link.send(counters.raise_to(spending))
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
