"""How much money a request holds, and so how many tokens it may have."""

from dataclasses import dataclass
from functools import partial
from typing import Self

from billing.amounts import Amount
from billing.prices.schemas import Rates
from billing.tokens import Tokens
from engine.messages import Allowance
from gateway.admission.refusals import OutOfMoneyError, TokenRateError
from gateway.admission.service import Admitter, Demand
from gateway.admission.ticket import Ticket
from gateway.backends.interface import Backend, Rendered
from gateway.errors import ApiError
from gateway.inference.leasing import LeasedPrompt
from gateway.inference.request import InferenceRequest
from gateway.inference.settlement import Admission

STEP = 256
"""Tokens by which an allowance grows, so that one request never locks up a whole balance."""


@dataclass(frozen=True)
class _Quote:
    """The most that a request costs, by the number of tokens in each of its `open_choices`."""

    rates: Rates
    prompt_cost: Amount
    ended_tokens: int
    open_choices: int

    def cost(self, tokens: int) -> Amount:
        return self.prompt_cost + self.rates.output.per_million(
            self.ended_tokens + self.open_choices * tokens
        )

    def affordable(self, room: Amount) -> int:
        each = self.cost(1) - self.cost(0)
        return (room - self.cost(0)) // each if each and room > self.cost(0) else 0


@dataclass(frozen=True)
class Funding:
    """Without `max_tokens`, `affordable_tokens` is what all the money that was free would buy each choice."""

    ticket: Ticket
    first_allowance: Allowance
    max_tokens: int | None
    affordable_tokens: int | None
    _rates: Rates
    _prompt_cost: Amount

    @classmethod
    async def secure(
        cls,
        admitter: Admitter,
        admission: Admission,
        request: InferenceRequest,
        backend: Backend,
        prompts: list[Rendered],
        leased: list[LeasedPrompt],
        salt: bytes,
    ) -> Self:
        """Admit the request, or raise. Where a refusal would not apply to less, ask again for less."""
        admit = partial(admitter.admit, admission.request_id, admission.caller, admission.admitted_at)
        rates, max_tokens = admission.price.rates(admission.tier), request.sampling.max_tokens
        prompt_tokens = sum(prompt.tokens for prompt in prompts)
        dearest = [prompt.dearest for prompt in leased] or [Tokens(uncached=prompt_tokens)]
        quote = _Quote(rates, Amount.sum(map(rates.most_for, dearest)), 0, request.choice_count)
        paid_for = 0 if request.caching.prewarm else max_tokens or STEP
        held_tokens = needed_tokens = prompt_tokens
        has_probed = False
        while True:
            try:
                ticket = await admit(
                    Demand(quote.cost(paid_for), held_tokens, needed_tokens, admission.tier == "batch")
                )
                break
            except OutOfMoneyError as refusal:
                if max_tokens or not (paid_for := quote.affordable(refusal.room)):
                    raise
            except TokenRateError:
                if has_probed:
                    raise
                has_probed = True
                held_tokens, needed_tokens = await _without_cache_reads(backend, prompts, leased, salt)
        allowance = Allowance(min(paid_for, STEP), final=paid_for <= (STEP if max_tokens else 1))
        room = None if max_tokens or not rates.output else ticket.room
        affordable = None if room is None else quote.affordable(room)
        return cls(ticket, allowance, max_tokens, affordable, rates, quote.prompt_cost)

    async def extend(self, tokens: int, ended_tokens: int, open_choices: int) -> int:
        """How many tokens each open choice may have after `tokens`: up to a step more."""
        if self.max_tokens:
            return min(tokens + STEP, self.max_tokens)  # held from the start
        quote, wanted = _Quote(self._rates, self._prompt_cost, ended_tokens, open_choices), tokens + STEP
        while wanted > tokens:
            try:
                await self.ticket.grow(quote.cost(wanted))
                return wanted
            except OutOfMoneyError as refusal:
                wanted = quote.affordable(refusal.room)
            except ApiError:
                break
        return tokens


async def _without_cache_reads(
    backend: Backend, prompts: list[Rendered], leased: list[LeasedPrompt], salt: bytes
) -> tuple[int, int]:
    """The tokens to hold against a rate, and those that must be free: one, if the backend cannot tell."""
    held = needed = 0
    for index, prompt in enumerate(prompts):
        cached = await backend.cached_tokens(prompt, salt)
        if leased:
            cached = await leased[index].expected_reads(cached or 0)
        held += prompt.tokens - (cached or 0)
        needed += 1 if cached is None else prompt.tokens - cached
    return held, needed
