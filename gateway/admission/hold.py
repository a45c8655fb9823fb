import dataclasses
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import StoreError
from saltgate.billing.metering.schemas import UsageRecord
from saltgate.billing.prices.tiers import Tier
from saltgate.billing.workers.catalog import Catalog
from saltgate.gateway.admission import operations as op
from saltgate.gateway.admission import refusals
from saltgate.gateway.admission.client import AdmissionClient
from saltgate.gateway.admission.counters import Counters, is_credit
from saltgate.gateway.admission.end_users import EndUserBudgets
from saltgate.gateway.admission.expiry import counts_on_expired_credit
from saltgate.gateway.admission.operations import Cap, Hold, Quota, Verdict, to_digits, to_units
from saltgate.gateway.admission.reservation import Reservation
from saltgate.gateway.admission.totals import BudgetTotals

_PAUSES_TO_GROW = (0.25,) * 40  # a running reply has much to lose, so it waits for the store to be rebuilt
# If there was room for this many like it a moment ago, a reply need not wait until its hold is released.
_AMPLE_REQUESTS = 100
_VERDICT_GOOD_MS = 250


class Demand(Struct, frozen=True, kw_only=True):
    """What a request to `model` asks to hold: `amount`, and the tokens of its prompt and output.

    Only `tokens_needed` must be free in the rates, or a `max_tokens` above a limit could never be served.
    Without a `max_tokens` the reply `is_open_ended`, and `output_tokens` stay held ahead of it.
    """

    model: str
    amount: Amount
    prompt_tokens: int
    output_tokens: int
    tokens_needed: int
    is_open_ended: bool
    tier: Tier
    end_user: str | None = None


class ActiveHold:
    """The money, rates and slots that one running request holds in the admission store."""

    def __init__(
        self,
        link: AdmissionClient,
        catalog: Catalog,
        totals: BudgetTotals,
        end_users: EndUserBudgets,
        own: Counters,
        hold: Hold,
        verdict: Verdict,
        demand: Demand,
    ) -> None:
        self.rates = refusals.rate_statuses(hold, verdict)
        self.reservation: Reservation | None = None
        self._link = link
        self._catalog = catalog
        self._totals = totals
        self._end_users = end_users
        self._counters = own
        self._hold = self._admitted = hold
        self._verdict = verdict
        self._demand = demand
        self._is_spooled = False
        self._counted_tokens = self._counted_prompt = 0
        self._held_prompt, self._held_output = demand.prompt_tokens, demand.output_tokens

    @property
    def room(self) -> Amount | None:
        """The most that could have been held at admission, if there is a most."""
        return min(refusals.rooms(self._admitted, self._verdict).values(), default=None)

    async def grow(self, amount: Amount) -> None:
        """Holds `amount` of money from now on. Raises `ApiError` if there is not so much."""
        if (digits := to_digits(amount)) <= self._hold.amount:
            return
        own = await self._counters_now(self._counters.model, amount)
        if not own.caps:
            return
        await self._totals.require(own.totals)
        grown = replace(self._hold, amount=digits, caps=own.caps)
        verdict = await self._ask(own, op.Grow(grown))
        if verdict.decision == "refused":
            raise (
                refusals.money_refusal(grown, verdict, own, may_shrink=True) or refusals.limits_unavailable()
            )
        self._hold = grown

    async def move_to(self, model: str, amount: Amount) -> None:
        """Goes on under the limits on another model, with `amount` held. Raises `ApiError` if it cannot.

        A refusal changes nothing. What was counted in the rates of the model before stays counted there.
        """
        own = await self._counters_now(model, amount)
        if amount:
            await self._totals.require(own.totals)
        old, demand = self._hold, self._demand
        moved = own.hold(old.id, old.admitted_ms, demand.tier, amount, self._held_prompt + self._held_output)
        added = replace(
            moved,
            admitted_ms=self._link.now_ms(),
            slots=_beyond(old.slots, moved.slots),
            request_rates=_beyond(old.request_rates, moved.request_rates),
            token_rates=_beyond(old.token_rates, moved.token_rates),
        )
        verdict = await self._ask(own, op.Move(moved, added, demand.tokens_needed))
        if verdict.decision == "refused":
            raise refusals.refusal(added, verdict, own, demand.tokens_needed, may_shrink=demand.is_open_ended)
        self._count_in(added.token_rates, self._counted_tokens)
        self._verdict = _verdict_on(moved, (self._admitted, self._verdict), (added, verdict))
        self._counters, self._hold, self._admitted = own, moved, moved
        self.rates = refusals.rate_statuses(moved, self._verdict)

    def count_prompt(self, uncached_tokens: int) -> None:
        """Counts the prompt's real tokens against the rates, in place of those that were held."""
        self._counted_prompt, self._held_prompt = uncached_tokens, 0
        self._count_up_to(uncached_tokens)

    def count_output(self, tokens_so_far: int) -> None:
        if not self._demand.is_open_ended:
            self._held_output = max(self._demand.output_tokens - tokens_so_far, 0)
        self._count_up_to(self._counted_prompt + tokens_so_far)
        if self.reservation:
            self.reservation.count_up_to(tokens_so_far)

    def count_all(self, record: UsageRecord) -> None:
        """Counts all its tokens against the rates, so that they are not free once it is released."""
        # An upstream does not say what it did for a prompt that was abandoned, so all of it counts.
        is_abandoned = record.status == "cancelled" and not record.tokens.prompt
        tokens = self._held_prompt if is_abandoned else record.tokens.rate_limited
        self._held_prompt = self._held_output = 0
        self._count_up_to(tokens)

    async def settle(self, record: UsageRecord, *, is_posted: bool) -> None:
        """Takes in a record that is durable. While it is only in the spool, its cost stays held."""
        self._is_spooled = not is_posted
        if self._is_spooled:
            spooled = replace(self._hold, amount=to_digits(record.cost), slots=[self._counters.running])
            self._link.send(op.Amend(spooled))
        elif counts_on_expired_credit(self._counters.caller, record.finished_at):
            with suppress(StoreError):
                await self._catalog.refresh()  # what the promotion paid has raised the tenant's cap
        if self.reservation:
            self.reservation.count_up_to(record.tokens.unwritten)

    async def release(self) -> None:
        """Frees it all, unless its record is in the spool: replaying that frees it."""
        if not self._is_spooled:
            self._link.send(op.Release(self._hold.id))
        if self.reservation or self._may_be_near_a_limit():
            await self._link.flush()  # the client's next request may go to another worker

    async def _ask(self, own: Counters, question: op.Grow | op.Move) -> Verdict:
        verdict = await self._end_users.verdict(
            own, question.hold, lambda: self._link.ask(question, _PAUSES_TO_GROW)
        )
        if verdict.decision == "closed":
            raise refusals.limits_unavailable()
        return verdict

    async def _counters_now(self, model: str, amount: Amount) -> Counters:
        """The limits to go on within. New credit helps a running reply, but no fee or expiry takes any."""
        own = Counters.of(self._catalog.latest(self._counters.caller), model, self._counters.day)
        admitted = {cap.name: cap.limit for cap in self._admitted.caps if is_credit(cap.name)}
        caps = [Cap(cap.name, max(cap.limit, admitted.get(cap.name, cap.limit))) for cap in own.caps]
        own = dataclasses.replace(own, caps=caps)
        if not amount:
            return own
        if not self._demand.amount:  # it was admitted as free, and has fallen back to a model that is not
            self._end_users.check_named(own.caller, self._demand.end_user)
        return await self._end_users.added_to(own, self._demand.end_user)

    def _may_be_near_a_limit(self) -> bool:
        hold, verdict = self._admitted, self._verdict
        if self._link.now_ms() - hold.admitted_ms > _VERDICT_GOOD_MS or self._hold.amount != hold.amount:
            return True
        ample = _AMPLE_REQUESTS * to_units(hold.amount)
        for cap, committed in zip(hold.caps, verdict.committed, strict=True):
            if to_units(cap.limit) - to_units(committed) < ample:
                return True
        for slot, running in zip(hold.slots, verdict.running, strict=True):
            if slot.limit - running < _AMPLE_REQUESTS:
                return True
        ample = _AMPLE_REQUESTS * max(self._counted_tokens, hold.tokens)
        for rate, reading in zip(hold.token_rates, verdict.tokens, strict=True):
            if rate.limit - reading.used < ample:
                return True
        return False

    def _count_up_to(self, tokens: int) -> None:
        """Counts tokens against the rates, and holds only what is still to come."""
        rates = self._hold.token_rates
        if (new := tokens - self._counted_tokens) > 0:
            self._count_in(rates, new)
            self._counted_tokens = tokens
        if rates and (held := self._held_prompt + self._held_output) != self._hold.tokens:
            self._hold = replace(self._hold, tokens=held)
            self._link.send(op.AmendTokens(self._hold))

    def _count_in(self, rates: list[Quota], tokens: int) -> None:
        if rates and tokens:
            now_ms = self._link.now_ms()
            for rate in rates:
                self._link.send(op.AddToRate(rate.name, tokens, now_ms, rate.limit))


def _beyond(old: list[Quota], new: list[Quota]) -> list[Quota]:
    names = {quota.name for quota in old}
    return [quota for quota in new if quota.name not in names]


def _verdict_on(moved: Hold, before: tuple[Hold, Verdict], move: tuple[Hold, Verdict]) -> Verdict:
    """One verdict on a moved hold. It has the move's readings, and those from before of what was kept."""
    running: dict[str, int] = {}
    readings: dict[str, op.Reading] = {}
    for hold, verdict in before, move:
        running |= zip((slot.name for slot in hold.slots), verdict.running, strict=True)
        rates = (rate.name for rate in hold.request_rates + hold.token_rates)
        readings |= zip(rates, verdict.requests + verdict.tokens, strict=True)
    return Verdict(
        "granted",
        move[1].committed,
        [running[slot.name] for slot in moved.slots],
        [readings[rate.name] for rate in moved.request_rates],
        [readings[rate.name] for rate in moved.token_rates],
    )
