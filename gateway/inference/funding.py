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
from saltgate.gateway.backends.interface import Backend, Rendered
from saltgate.gateway.errors import ApiError
from saltgate.gateway.inference.request import InferenceRequest
from saltgate.gateway.leases.claim import LeaseClaim

STEP = 256
"""Tokens by which an allowance grows, so that one request never locks up a whole balance."""


class _Quote(Struct, frozen=True):
    """The most that a request costs, by the number of tokens in each of its `open_choices`."""

    rates: RateCard
    prompt_cost: Amount
    ended_tokens: int
    open_choices: int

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
        backend: Backend,
        prompts: list[Rendered],
        leases: list[LeaseClaim],
        salt: bytes,
    ) -> Self:
        """Takes the hold, or raises `ApiError`. Where a refusal would not apply to less, it asks for less."""
        admit = partial(limiter.admit, terms.request_id, terms.caller, terms.admitted_at)
        rates, max_tokens = terms.price.rates(terms.tier), request.sampling.max_tokens
        prompt_tokens = sum(prompt.tokens for prompt in prompts)
        dearest = [lease.prompt.dearest for lease in leases] or [Tokens(uncached=prompt_tokens)]
        quote = _Quote(rates, Amount.sum(map(rates.most_for, dearest)), 0, request.choice_count)
        is_open_ended = max_tokens is None
        paid_for = 0 if request.caching.prewarm else STEP if max_tokens is None else max_tokens
        held_tokens = needed_tokens = prompt_tokens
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
                held_tokens, needed_tokens = await _without_cache_reads(backend, prompts, leases, salt)
        allowance = Allowance(min(paid_for, STEP), final=paid_for <= (1 if is_open_ended else STEP))
        room = hold.room if is_open_ended and rates.rate("output") else None
        affordable = None if room is None else quote.affordable(room)
        return cls(hold, allowance, max_tokens, affordable, rates, quote.prompt_cost)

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


async def _without_cache_reads(
    backend: Backend, prompts: list[Rendered], leases: list[LeaseClaim], salt: bytes
) -> tuple[int, int]:
    """The prompts' tokens that will not be read from the cache: at the most, and most likely."""
    held = needed = 0
    for index, prompt in enumerate(prompts):
        cached = await backend.cached_tokens(prompt, salt)
        if leases:
            cached = await leases[index].expected_reads(cached)
        held += prompt.tokens - cached
        needed += prompt.likely_tokens - cached
    return held, needed
