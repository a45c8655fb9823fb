"""How much money and rate a request holds, and so how many tokens it may have."""

from functools import partial
from typing import Self

from msgspec import Struct

from saltgate.billing.core.amounts import Amount
from saltgate.billing.prices.rate_card import RateCard
from saltgate.billing.prices.tokens import Tokens
from saltgate.engine.messages import Allowance
from saltgate.gateway.admission.hold import ActiveHold, Demand
from saltgate.gateway.admission.refusals import OutOfMoneyError, TokenRateError
from saltgate.gateway.admission.service import Limiter
from saltgate.gateway.admission.terms import RequestTerms
from saltgate.gateway.errors import ApiError
from saltgate.gateway.inference.request import InferenceRequest
from saltgate.gateway.leases.service import Claim
from saltgate.gateway.models.target import Target

STEP = 256
"""Tokens by which an allowance grows, so that one request never locks up a whole balance."""


class _Quote(Struct, frozen=True):
    """The most that a request costs, by the number of tokens in each of its `open_choices`."""

    rates: RateCard
    prompt_cost: Amount
    ended_tokens: int
    open_choices: int

    @classmethod
    def of(cls, terms: RequestTerms, request: InferenceRequest, target: Target, leases: list[Claim]) -> Self:
        rates = terms.price.rates(terms.tier)
        dearest = [one.dearest for one in leases] or [Tokens(uncached=one.tokens) for one in target.prompts]
        return cls(rates, Amount.sum(map(rates.most_for, dearest)), 0, request.choice_count)

    def cost(self, tokens: int) -> Amount:
        return self.prompt_cost + self.rates.charge("output", self.ended_tokens + self.open_choices * tokens)

    def affordable(self, room: Amount) -> int:
        each = self.cost(1) - self.cost(0)
        return (room - self.cost(0)) // each if each and room > self.cost(0) else 0


class Funding(Struct, frozen=True):
    """A request's hold, and the allowances that it pays for.

    Without `max_tokens`, `affordable_tokens` is what all the money that was free would buy each choice.
    """

    hold: ActiveHold
    first_allowance: Allowance
    max_tokens: int | None
    affordable_tokens: int | None
    _rates: RateCard
    _prompt_cost: Amount

    @classmethod
    async def secure(
        cls,
        limiter: Limiter,
        terms: RequestTerms,
        request: InferenceRequest,
        target: Target,
        leases: list[Claim],
        salt: bytes,
    ) -> Self:
        """Takes the hold, or raises `ApiError`. Where a refusal would not apply to less, it asks for less."""
        admit = partial(limiter.admit, terms.request_id, terms.caller, terms.admitted_at)
        quote, paid_for = _Quote.of(terms, request, target, leases), _first_held_tokens(request)
        is_open_ended = request.max_tokens is None
        held_tokens = needed_tokens = sum(prompt.tokens for prompt in target.prompts)
        has_probed = False
        while True:
            demand = Demand(
                model=terms.price.model,
                amount=quote.cost(paid_for),
                prompt_tokens=held_tokens,
                output_tokens=request.choice_count * paid_for,
                tokens_needed=needed_tokens,
                is_open_ended=is_open_ended,
                tier=terms.tier,
                end_user=request.attribution.end_user,
            )
            try:
                hold = await admit(demand)
                break
            except OutOfMoneyError as refusal:
                if not (is_open_ended and (paid_for := quote.affordable(refusal.room))):
                    raise
            except TokenRateError:
                if has_probed:
                    raise
                has_probed = True
                held_tokens, needed_tokens = await _without_cache_reads(target, leases, salt)
        return cls._of(hold, request, quote, paid_for)

    async def moved(
        self, terms: RequestTerms, request: InferenceRequest, target: Target, leases: list[Claim]
    ) -> Self:
        """The same hold, sized for another member or model. Raises `ApiError` if it cannot be."""
        quote, paid_for = _Quote.of(terms, request, target, leases), _first_held_tokens(request)
        while True:
            try:
                await self.hold.move_to(terms.price.model, quote.cost(paid_for))
                return self._of(self.hold, request, quote, paid_for)
            except OutOfMoneyError as refusal:
                if not (request.max_tokens is None and (paid_for := quote.affordable(refusal.room))):
                    raise

    @classmethod
    def _of(cls, hold: ActiveHold, request: InferenceRequest, quote: _Quote, paid_for: int) -> Self:
        max_tokens = request.max_tokens
        allowance = Allowance(min(paid_for, STEP), final=paid_for <= (1 if max_tokens is None else STEP))
        room = hold.room if max_tokens is None and quote.rates.rate("output") else None
        affordable = None if room is None else quote.affordable(room)
        return cls(hold, allowance, max_tokens, affordable, quote.rates, quote.prompt_cost)

    async def extend(self, tokens: int, ended_tokens: int, open_choices: int) -> int:
        """How many tokens each open choice may have after `tokens`: up to a step more."""
        if self.max_tokens is not None:
            return min(tokens + STEP, self.max_tokens)  # held from the start
        quote, wanted = _Quote(self._rates, self._prompt_cost, ended_tokens, open_choices), tokens + STEP
        while wanted > tokens:
            try:
                await self.hold.grow(quote.cost(wanted))
                return wanted
            except OutOfMoneyError as refusal:
                wanted = quote.affordable(refusal.room)
            except ApiError:
                break
        return tokens


def _first_held_tokens(request: InferenceRequest) -> int:
    max_tokens = request.max_tokens
    return 0 if request.caching.prewarm else STEP if max_tokens is None else max_tokens


async def _without_cache_reads(target: Target, leases: list[Claim], salt: bytes) -> tuple[int, int]:
    """The prompts' tokens that will not be read from the cache: at the most, and most likely."""
    held = needed = 0
    for index, prompt in enumerate(target.prompts):
        cached = await target.member.backend.cached_tokens(prompt, salt)
        if leases:
            cached = await leases[index].expected_reads(cached)
        held += prompt.tokens - cached
        needed += prompt.likely_tokens - cached
    return held, needed
