"""Random arrivals and aborts on tiny pools. The scripted model checks every KV slot that a step reads."""

import random
from collections import Counter, defaultdict

import pytest

from harness.checkpoints import END
from saltgate.engine import SamplingParams
from saltgate.engine.messages import PRIORITY_CLASSES, Delta, Finished, Generate, SchedulingParams, Started
from tests.support.engines import KINDS, ScriptedDrafter, ScriptedEngine
from tests.support.sweeps import sized

SEEDS = range(sized(120, thorough=600))
PIPELINE_SEEDS = range(sized(18, thorough=45))


def next_token(tokens, choice):
    mixed = hash((*tokens, choice))
    return END if mixed % 23 == 0 else ord("a") + mixed % 2


def fair_guess(sequence):
    return next_token(sequence.tokens, sequence.choice) ^ (hash(tuple(sequence.tokens)) % 5 == 0)


def expected_reply(request, choice, context):
    tokens = list(request.prompt)
    limit = len(tokens) + request.sampling.max_tokens if request.sampling.max_tokens else context
    while len(tokens) < limit and tokens[-1] != END:
        tokens.append(next_token(tokens, choice))
    return tokens[len(request.prompt) :]


class Simulation:
    def __init__(self, tokenizer, seed, priorities=PRIORITY_CLASSES, kind="dense", stages=1, **settings):
        self.settings = settings
        self.priorities = priorities
        self.random = random.Random(seed)
        self.budget, self.max_running = self.random.choice([1, 2, 5, 16, 64]), self.random.randint(1, 6)
        self.engine = ScriptedEngine(
            tokenizer,
            lambda sequence: next_token(sequence.tokens, sequence.choice),
            blocks=self.random.randint(2, 12),
            block_size=self.random.choice([1, 2, 4]),
            budget=self.budget,
            max_running=self.max_running,
            works_ahead=seed % 3 == 1 or seed % 6 == 2,
            drafter=ScriptedDrafter(fair_guess) if seed % 3 == 2 else None,
            stages=stages,
            **KINDS[kind],
        )
        self.context = self.engine.info.max_model_len
        # Few stems, so that prompts often share a prefix, within a salt and across salts.
        self.stems = [self.random.choices(b"ab", k=self.context) for _ in range(2)]
        self.requests = {}
        self.events = defaultdict(list)

    def arrive(self):
        length = self.random.randint(1, self.context - 1)
        max_tokens = self.random.choice([None, self.random.randint(1, self.context - length)])
        sampling = SamplingParams(n=self.random.choice([1, 1, 3]), max_tokens=max_tokens, **self.settings)
        salt = self.random.choice([b"one", b"two", b"three"])
        scheduling = SchedulingParams(
            salt.decode(), len(salt) - 2, self.random.choice([*self.priorities, "normal", "normal"])
        )
        request = Generate(
            str(len(self.requests)),
            self.random.choice(self.stems)[:length],
            sampling,
            salt,
            scheduling=scheduling,
        )
        self.requests[request.request_id] = request
        self.engine.add(request)
        return request.request_id

    def note(self, events):
        for event in events:
            self.events[event.request_id].append(event)
        self.check_blocks()

    def step(self):
        busy, steps = self.engine.request_count, len(self.engine.model.step_sizes)
        self.note(self.engine.step())
        assert self.engine.is_computing or not busy, "a step did nothing while work waited"
        overlaps = self.engine.model.works_ahead or self.engine.model.earlier_stages
        assert overlaps or len(self.engine.model.step_sizes) == steps + bool(busy)

    def check_blocks(self):
        scheduler, pool = self.engine.scheduler, self.engine.pool
        salts = defaultdict(set)
        for sequence in scheduler.running:
            assert len(set(sequence.blocks)) == len(sequence.blocks)
            offsets = sequence.state.pages if sequence.state else ()
            in_flight = len(sequence.drafts) if self.engine.model.earlier_stages else 0
            assert max(offsets, default=0) <= sequence.scheduled + in_flight, (
                "a wrong draft's state is still held"
            )
            for block in sequence.blocks:
                salts[block].add(self.requests[sequence.request_id].salt)
        assert all(len(users) == 1 for users in salts.values()), "a block is shared across salts"
        assert pool.free_blocks + len(salts) == pool.block_count, "a block leaked"
        assert not any(
            sequence.blocks for queue in scheduler.shares.queues.values() for sequence in queue.waiting
        )
        assert len(scheduler.running) <= self.max_running

    def run(self):
        for _ in range(60):
            match self.random.choices(["arrive", "abort", "step"], [3, 1, 8]):
                case ["arrive"]:
                    self.arrive()
                case ["abort"] if self.requests:
                    self.note(self.engine.abort(self.random.choice(list(self.requests))))
                case _:
                    self.step()
        while self.engine.request_count:
            self.step()
        return self


@pytest.fixture(scope="module", params=KINDS)
def simulations(tokenizer, request):
    seeds = SEEDS if request.param == "dense" else SEEDS[: len(SEEDS) // 2]
    runs = [*((seed, 1) for seed in seeds), *((seed, 2 + seed // 3 % 3) for seed in PIPELINE_SEEDS)]
    return [Simulation(tokenizer, seed, kind=request.param, stages=stages).run() for seed, stages in runs]


def test_the_simulations_reach_the_hard_cases(simulations):
    seen = Counter(preempted=sum(one.engine.scheduler.preemptions for one in simulations))
    seen["worked ahead"] = sum(one.engine.model.tokens_taken_early for one in simulations)
    for events in (events for one in simulations for events in one.events.values()):
        end = events[-1]
        seen["reused"] += end.reused_tokens > 0
        seen["aborted waiting"] += end.aborted and len(events) == 1
        seen["aborted in prefill"] += end.aborted and len(events) == 2
        seen["aborted in decode"] += end.aborted and end.output_tokens > 0
        seen["drafts accepted"] += end.accepted_tokens > 1
        seen["drafts rejected"] += end.drafted_tokens > end.accepted_tokens
    assert len(seen) == 8
    assert min(seen.values()) >= 20, seen


def test_every_block_comes_back(simulations):
    for pool in (pool for simulation in simulations for pool in simulation.engine.caches.pools):
        assert sorted(pool.acquire(pool.block_count)) == list(range(pool.block_count))


def test_no_step_exceeds_the_token_budget(simulations):
    for simulation in simulations:
        assert max(simulation.engine.model.step_sizes, default=0) <= simulation.budget


def test_every_request_ends_once_with_the_tokens_it_would_get_alone(simulations):
    for simulation in simulations:
        for request in simulation.requests.values():
            *before, end = simulation.events[request.request_id]
            assert isinstance(end, Finished)
            assert not any(isinstance(event, Finished) for event in before)
            deltas = [event for event in before if isinstance(event, Delta)]
            assert end.output_tokens == len(deltas)
            for choice in range(request.sampling.n):
                tokens = [delta.token_ids[0] for delta in deltas if delta.choice == choice]
                expected = expected_reply(request, choice, simulation.context)
                assert tokens == (expected[: len(tokens)] if end.aborted else expected)


def test_the_prompt_is_counted_once_and_split_when_first_scheduled(simulations):
    for simulation in simulations:
        for request in simulation.requests.values():
            first, end = simulation.events[request.request_id][0], simulation.events[request.request_id][-1]
            assert end.reused_tokens == (first.reused_tokens if isinstance(first, Started) else 0)
            counted = end.reused_tokens + end.computed_prompt_tokens
            assert counted == len(request.prompt) if end.output_tokens else counted < len(request.prompt)


@pytest.mark.parametrize("seed", range(52))
def test_no_request_starves_while_others_keep_arriving(tokenizer, seed):
    kind, stages = list(KINDS)[seed // 3 % 3], 1 if seed < 40 else 2 + seed % 2
    simulation = Simulation(tokenizer, seed, priorities=["normal"], kind=kind, stages=stages)
    early = [simulation.arrive() for _ in range(5)]
    # At worst each choice runs alone at one token a step, after the other owners' turns.
    choices = sum(simulation.requests[request_id].sampling.n for request_id in early)
    for _ in range(choices * simulation.context * 14 + 3000):
        if all(
            isinstance(event, Finished) for one in early for event in simulation.events[one][-1:] or [None]
        ):
            break
        if simulation.engine.request_count < 12:
            simulation.arrive()
        simulation.step()
    for request_id in early:
        assert isinstance(simulation.events[request_id][-1], Finished)
