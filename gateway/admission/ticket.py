from msgspec.structs import replace

from billing.amounts import Amount
from billing.catalog import Catalog
from billing.metering.schemas import UsageRecord
from gateway.admission import operations as op
from gateway.admission import refusals
from gateway.admission.counters import Counters
from gateway.admission.link import Link
from gateway.admission.operations import Hold, Verdict, to_digits
from gateway.admission.reservation import Reservation

_PAUSES_TO_GROW = (0.25,) * 40  # a running reply has much to lose, so it waits for the store to be rebuilt
# If there was room for this many like it a moment ago, a reply need not wait until its hold is released.
_AMPLE_REQUESTS = 100
_VERDICT_GOOD_MS = 250


class Ticket:
    """What one admitted request holds. It ends with `settle` or `release`."""

    def __init__(self, link: Link, catalog: Catalog, own: Counters, hold: Hold, verdict: Verdict) -> None:
        self.rates = refusals.rate_statuses(hold, verdict)
        self.reservation: Reservation | None = None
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
        verdict = await self._link.ask(op.Grow(grown), _PAUSES_TO_GROW)
        if verdict.decision == "closed":
            raise refusals.limits_unavailable()
        if verdict.decision == "refused":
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
        if self.reservation:
            self.reservation.count_up_to(tokens_so_far)

    async def settle(self, record: UsageRecord, *, is_posted: bool) -> None:
        """Posting a record releases its hold. While it is in the spool, its cost stays held."""
        # An upstream does not say what it did for a prompt that was abandoned, so all of it counts.
        is_abandoned = record.status == "cancelled" and not record.tokens.prompt
        self._count_up_to(self._hold.tokens if is_abandoned else record.tokens.rate_limited)
        if not is_posted:
            self._link.send(op.Amend(replace(self._hold, amount=to_digits(record.cost), slots=[], tokens=0)))
        if self.reservation:
            self.reservation.settle(record)
        if self.reservation or self._may_be_near_a_limit():
            await self._link.flush()  # the client's next request may go to another worker

    def release(self) -> None:
        self._link.send(op.Release(self._hold.id))
        if self.reservation:
            self.reservation.release()

    def _may_be_near_a_limit(self) -> bool:
        hold, verdict = self._admitted, self._verdict
        if self._link.now_ms() - hold.admitted_ms > _VERDICT_GOOD_MS or self._hold.amount != hold.amount:
            return True
        money = zip(hold.caps, verdict.committed, strict=True)
        slots = zip(hold.slots, verdict.running, strict=True)
        tokens = zip(hold.token_rates, verdict.tokens, strict=True)
        return (
            any(int(cap.limit) - int(used) < _AMPLE_REQUESTS * int(hold.amount) for cap, used in money)
            or any(slot.limit - used < _AMPLE_REQUESTS for slot, used in slots)
            or any(rate.limit - read.used < _AMPLE_REQUESTS * self._counted_tokens for rate, read in tokens)
        )

    def _count_up_to(self, tokens: int) -> None:
        if tokens > self._counted_tokens:
            for rate in self._hold.token_rates:
                self._link.send(op.Count(rate.name, tokens - self._counted_tokens, self._link.now_ms()))
            self._counted_tokens = tokens
