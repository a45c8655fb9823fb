"""Makes up prompts, and bills them by the real lease rules and prices. Only the engine's part is made up."""

import math
import random
from base64 import b64encode
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import NamedTuple

from msgspec.structs import replace

from saltgate.billing.accounts.schemas import Caller
from saltgate.billing.activity.recorder import ActivityRecorder
from saltgate.billing.caching.breakpoints import Marker, breakpoints_of
from saltgate.billing.caching.classes import reusable_tokens
from saltgate.billing.caching.prefixes import HASH_LENGTH, Prefix
from saltgate.billing.core.clock import Clock, milliseconds
from saltgate.billing.core.ids import new_id
from saltgate.billing.metering.schemas import Posting, Timings
from saltgate.billing.models.upstreams import ENGINE
from saltgate.billing.workers.catalog import Catalog
from saltgate.engine.messages import ModelInfo, Occupancy, TierTokens
from saltgate.gateway.admission.memory_leases import MemoryLeases
from saltgate.gateway.admission.terms import RequestTerms
from saltgate.gateway.backends.interface import BackendUsage
from saltgate.gateway.demo.profiles import LARGE, OVERFLOW, Program
from saltgate.gateway.errors import model_failed
from saltgate.gateway.inference.settle import usage_record
from saltgate.gateway.leases.charge import BilledPrompt, CacheCharge
from saltgate.gateway.leases.prompt import LeasedPrompt

BLOCK_SIZE = 16
ROUTE = "synthetic"

_END_USERS = [f"customer-{number}" for number in (17, 17, 17, 42, 42, 108, 256)]
_FEATURES = "feature=chat", "feature=search"

_BUSIEST_HOUR, _HOURS_OF_SPREAD = 14, 5
_WEEKEND_SHARE = 0.45
_FAILING, _LEAVING = 0.002, 0.01
_REFUSALS = [  # each with its chance
    (0.012, 429, "rate_limit_exceeded"),
    (0.004, 400, "context_length_exceeded"),
    (0.003, 429, "concurrency_limit_exceeded"),
]


class DemoPrompt(NamedTuple):
    """A made-up request. `block_hashes` stands for its text, as it does for a real one."""

    at: datetime
    caller: Caller
    program: Program
    tokens: int
    block_hashes: str
    output_tokens: int


def prompts_of(
    caller: Caller, program: Program, day: datetime, busyness: float, chance: random.Random
) -> Iterator[DemoPrompt]:
    """The prompts of all the conversations that start on `day`."""
    shared = _block_hashes(random.Random(program.key_name), program.shared_tokens // BLOCK_SIZE + 1)
    usual = program.conversations_a_day * busyness * (_WEEKEND_SHARE if day.weekday() >= 5 else 1)
    for _ in range(round(usual * chance.uniform(0.75, 1.25))):
        at = day + timedelta(hours=chance.gauss(_BUSIEST_HOUR, _HOURS_OF_SPREAD) % 24)
        tokens, block_hashes = program.shared_tokens, shared
        for _ in range(_about(program.turns, chance)):
            tokens += _about(program.turn_tokens, chance)
            block_hashes += _block_hashes(chance, tokens // BLOCK_SIZE + 1 - len(block_hashes) // HASH_LENGTH)
            output_tokens = _about(program.output_tokens, chance)
            yield DemoPrompt(at, caller, program, tokens, block_hashes, output_tokens)
            tokens += output_tokens
            at += timedelta(seconds=20 + _about(program.pause_seconds, chance))


def _about(usual: int, chance: random.Random) -> int:
    return math.ceil(usual * chance.lognormvariate(-0.1, 0.4))


def _block_hashes(chance: random.Random, blocks: int) -> str:
    return b64encode(chance.randbytes(blocks * HASH_LENGTH * 3 // 4)).decode()


class _UnlimitedRetention:
    info = ModelInfo(10**6, 0, "", BLOCK_SIZE, TierTokens(0, 0, disk=10**9))
    occupancy = Occupancy.when_empty(info)

    def purge(self, epochs: Mapping[str, int]) -> None:
        """Do nothing, since there are no blocks to delete."""


@dataclass
class SimulatedServer:
    catalog: Catalog
    tally: ActivityRecorder
    clock: Clock
    chance: random.Random
    leases: MemoryLeases = field(default_factory=MemoryLeases)

    def answer(self, prompt: DemoPrompt) -> Posting | None:
        """Bill a prompt, or return `None` if it is refused. The clock must be at the prompt's time."""
        for likelihood, status, code in _REFUSALS:
            if self.chance.random() < likelihood:
                self.tally.note_refusal(prompt.caller, ROUTE, status, code, None, "A synthetic refusal.")
                return None
        price = self.catalog.prices.in_force(prompt.program.model.name, prompt.caller.tenant, prompt.at)
        assert price
        terms = RequestTerms(new_id("req", prompt.at), ROUTE, prompt.caller, price, prompt.at)
        usages, billed, error = [], [], None
        timings = Timings(self.chance.uniform(5, 50))
        if self.chance.random() < _FAILING:
            error = model_failed("A synthetic failure.")
        else:
            usage, own = self._generate(prompt, terms)
            usages, billed, timings = [usage], [own], self._timings(prompt, usage)
        ended_at = prompt.at + timedelta(milliseconds=timings.total_ms)
        self.tally.note_record(record := usage_record(terms, usages, billed, error, timings, ended_at))
        overflows = prompt.program.model is LARGE and not prompt.program.ttl and prompt.tokens % 3 == 0
        record = replace(record, member=OVERFLOW.name if overflows else ENGINE)
        if prompt.tokens % 3:  # by its length, so that the other draws stay as they are
            end_user, feature = _END_USERS[prompt.tokens % len(_END_USERS)], _FEATURES[prompt.tokens % 2]
            record = replace(record, end_user=end_user, tags=[feature])
        return Posting(record, cache=[one.posting for one in billed if one.posting])

    def _generate(self, prompt: DemoPrompt, terms: RequestTerms) -> tuple[BackendUsage, BilledPrompt]:
        ttl, at_ms = prompt.program.ttl, milliseconds(prompt.at)
        markers = [Marker(prompt.tokens, 0, ttl, "cache_control", is_implicit=False)] if ttl else []
        leased = LeasedPrompt(
            terms,
            prompt.tokens,
            Prefix(prompt.caller.tenant.id, 0, terms.price.model, BLOCK_SIZE, prompt.block_hashes),
            breakpoints_of(markers, None, terms.price, BLOCK_SIZE),
            _UnlimitedRetention(),
            default_share=1,
        )
        self.leases.advance(at_ms)
        coverage = self.leases.find(leased.prefix)
        plan = leased.plan(coverage)
        assert plan
        charge = CacheCharge(leased, plan, coverage, self.clock())
        for grant in filter(None, (charge.renewal, charge.buy(self.clock()))):
            self.leases.grant(grant)
        found = max((one.stop for one in coverage.segments if one.covers(0, at_ms)), default=0)
        reused = min(found, reusable_tokens(prompt.tokens, BLOCK_SIZE))
        has_left = self.chance.random() < _LEAVING
        output = prompt.output_tokens // (3 if has_left else 1)
        usage = BackendUsage(prompt.tokens - reused, reused, output, has_left)
        return usage, charge.bill(usage, keeps_history=True)

    def _timings(self, prompt: DemoPrompt, usage: BackendUsage) -> Timings:
        model, noise = prompt.program.model, self.chance.lognormvariate
        started = 8 * noise(0, 0.9)
        prefill = usage.computed_tokens / model.prefill_tokens_per_ms * noise(0, 0.15)
        first_token = started + model.token_ms + prefill
        per_token = model.token_ms * noise(0, 0.18)
        total = first_token + per_token * usage.output_tokens
        times = total, started, first_token, per_token, first_token - started
        return Timings(*(round(one, 3) for one in times))
