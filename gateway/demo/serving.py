"""Takes made-up prompts through the real lease rules and pricing. Only the engine's part is invented."""

import random
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path

from billing.activity.tally import Tally
from billing.caching.breakpoints import Marker, breakpoints_of
from billing.caching.classes import reusable_tokens
from billing.caching.prefixes import Prefix
from billing.catalog import Catalog
from billing.clock import Clock, milliseconds
from billing.ids import new_id
from billing.metering.schemas import Posting, Timings
from billing.tokens import Tokens
from engine.messages import ModelInfo, Occupancy, TierTokens
from gateway.admission.leases import Leases
from gateway.admission.link import Link
from gateway.admission.memory import MemoryStore
from gateway.admission.memory_leases import MemoryLeases
from gateway.backends.interface import Work
from gateway.config import GatewayConfig
from gateway.demo.traffic import BLOCK_SIZE, Prompt
from gateway.errors import ApiError, model_failed
from gateway.inference.booking import Booking
from gateway.inference.leasing import LeasedPrompt, Leasing
from gateway.inference.settlement import Admission, usage_record

ROUTE = "synthetic"

_FAILING, _LEAVING = 0.002, 0.01
_REFUSALS = [  # each with its chance
    (0.012, 429, "rate_limit_exceeded"),
    (0.004, 400, "context_length_exceeded"),
    (0.003, 429, "concurrency_limit_exceeded"),
]


class _RoomyKeeper:
    info = ModelInfo(10**6, 0, "", BLOCK_SIZE, TierTokens(0, 0, disk=10**9))
    occupancy = Occupancy("", TierTokens(0, 0, 0), has_room=True)

    def purge(self, epochs: Mapping[str, int]) -> None:
        """It holds nothing."""


class PretendServer:
    def __init__(self, catalog: Catalog, tally: Tally, clock: Clock, chance: random.Random) -> None:
        self._catalog = catalog
        self._tally = tally
        config = GatewayConfig(database_url="", data_dir=Path())
        self._leasing = Leasing(Leases(Link(MemoryStore(), "", clock)), {}, catalog, config, clock)
        self._chance = chance
        self._leases = MemoryLeases()

    def answer(self, prompt: Prompt) -> Posting | None:
        """`None` if it is refused. The clock says that it is the prompt's time."""
        for likelihood, status, code in _REFUSALS:
            if self._chance.random() < likelihood:
                self._tally.note_refusal(prompt.caller, ROUTE, status, code, None, "A synthetic refusal.")
                return None
        price = self._catalog.prices.in_force(prompt.program.model.name, prompt.caller.tenant, prompt.at)
        assert price
        admission = Admission(new_id("req", prompt.at), ROUTE, prompt.caller, price, prompt.at)
        ending: Work | ApiError = model_failed("A synthetic failure.")
        timings = Timings(self._chance.uniform(5, 50))
        if self._chance.random() >= _FAILING:
            ending, timings = self._generate(prompt, admission)
        record = usage_record(
            admission, [ending], timings, prompt.at + timedelta(milliseconds=timings.total_ms)
        )
        self._tally.note_record(record)
        return Posting(
            record, cache=[ending.cache_posting] if isinstance(ending, Work) and ending.cache_posting else []
        )

    def _generate(self, prompt: Prompt, admission: Admission) -> tuple[Work, Timings]:
        ttl, at_ms = prompt.program.ttl, milliseconds(prompt.at)
        markers = [Marker(prompt.tokens, 0, ttl, "cache_control", is_implicit=False)] if ttl else []
        leased = LeasedPrompt(
            admission,
            prompt.tokens,
            Prefix(prompt.caller.tenant.id, 0, admission.price.model, BLOCK_SIZE, prompt.trail),
            breakpoints_of(markers, None, admission.price, BLOCK_SIZE),
            _RoomyKeeper(),
            self._leasing,
        )
        self._leases.advance(at_ms)
        coverage = self._leases.find(leased.prefix)
        plan = leased.plan(coverage)
        assert plan
        booking = Booking(leased, plan, coverage)
        for grant in filter(None, (booking.renewal, booking.buy())):
            self._leases.grant(grant)
        found = max((one.stop for one in coverage.stretches if one.covers(0, at_ms)), default=0)
        reused = min(found, reusable_tokens(prompt.tokens, BLOCK_SIZE))
        has_left = self._chance.random() < _LEAVING
        tokens = Tokens(prompt.tokens - reused, reused, output=prompt.output_tokens // (3 if has_left else 1))
        return booking.settled(Work(tokens, has_left)), self._timings(prompt, tokens)

    def _timings(self, prompt: Prompt, tokens: Tokens) -> Timings:
        model, noise = prompt.program.model, self._chance.lognormvariate
        started = 8 * noise(0, 0.9)
        first_token = (
            started + model.token_ms + tokens.uncached / model.prefill_tokens_per_ms * noise(0, 0.15)
        )
        per_token = model.token_ms * noise(0, 0.18)
        total = first_token + per_token * tokens.output
        return Timings(*(round(one, 3) for one in (total, started, first_token, per_token)))
