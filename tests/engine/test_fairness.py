"""Sharing and latency targets, on a scripted model whose clock follows the work that it does."""

import random
from collections import Counter, defaultdict
from itertools import count, pairwise

import pytest

from saltgate.engine import SamplingParams
from saltgate.engine.errors import TooLateError
from saltgate.engine.messages import Delta, Finished, Generate, SchedulingParams
from tests.support.engines import ScriptedEngine

HEAVY, LIGHT = SchedulingParams("heavy"), SchedulingParams("light")


def seconds_for(chunks):
    """Weights take 20 ms to read, a token 4 ms to multiply, and attention grows with the context."""
    tokens = sum(chunk.stop - chunk.start for chunk in chunks)
    return max(0.02, 0.004 * tokens) + sum(1e-5 * (one.stop - one.start) * one.stop for one in chunks)


class Rig:
    def __init__(self, tokenizer, **options):
        options = {"blocks": 1024, "budget": 64, "max_running": 8, "seconds_for": seconds_for} | options
        self.engine = ScriptedEngine(tokenizer, lambda sequence: 97, **options)
        self.random, self.names = random.Random(0), map(str, count())
        self.open, self.sent, self.times = {}, {}, defaultdict(list)
        self.served = Counter()
        self.floods = {}

    def send(self, scheduling, prompt=16, reply=16):
        name, tokens = next(self.names), self.random.choices(range(256), k=prompt)
        self.engine.add(Generate(name, tokens, SamplingParams(max_tokens=reply), b"", scheduling=scheduling))
        self.open[name], self.sent[name] = scheduling, self.engine.model.now
        return name

    def step(self, steps=1):
        for _ in range(steps):
            for scheduling, (depth, *lengths) in self.floods.items():
                for _ in range(depth - list(self.open.values()).count(scheduling)):
                    self.send(scheduling, *(self.random.randint(one // 2, one * 3 // 2) for one in lengths))
            for event in self.engine.step():
                if isinstance(event, Delta):
                    self.times[event.request_id].append(self.engine.model.now)
                elif isinstance(event, Finished):
                    self.served[self.open.pop(event.request_id)] += (
                        event.computed_prompt_tokens + event.output_tokens
                    )

    def first_token_seconds(self, name):
        while not self.times[name]:
            self.step()
        return self.times[name][0] - self.sent[name]


def test_a_flood_queues_behind_itself_and_no_throughput_is_lost(tokenizer):
    results = {}
    for own in (HEAVY, LIGHT):
        rig = Rig(tokenizer)
        rig.floods[HEAVY] = 64, 16, 16
        rig.step(50)
        waits = []
        for _ in range(5):
            waits.append(rig.first_token_seconds(rig.send(own)))
            rig.step(60)
        results[own] = max(waits), rig.served.total() / rig.engine.model.now
    assert results[LIGHT][0] < results[HEAVY][0] / 10
    assert results[LIGHT][1] > 0.9 * results[HEAVY][1]


@pytest.mark.parametrize(
    ("max_running", "shapes"),
    [(8, [(16, 16)] * 2), (8, [(40, 4), (4, 20)]), (8, [(4, 20), (40, 4)]), (128, [(8, 24)] * 2)],
)
def test_backlogged_owners_get_tokens_by_weight_whatever_their_requests_are_like(
    tokenizer, max_running, shapes
):
    rig, owners = (
        Rig(tokenizer, max_running=max_running),
        (SchedulingParams("a", 3), SchedulingParams("b", 1)),
    )
    rig.floods = {owner: (24, *shape) for owner, shape in zip(owners, shapes, strict=True)}
    rig.step(200)
    rig.served.clear()
    rig.step(1200)
    assert rig.served[owners[0]] / rig.served[owners[1]] == pytest.approx(3, rel=0.1)


def test_a_prompt_that_is_preempted_before_it_runs_does_not_count_as_served(tokenizer):
    rig, owners = (
        Rig(tokenizer, max_running=16, budget=256),
        (SchedulingParams("a", 3), SchedulingParams("b", 1)),
    )
    rig.floods = dict.fromkeys(owners, (32, 64, 32))
    rig.step(100)
    rig.served.clear()
    rig.step(1200)
    assert rig.engine.scheduler.preemptions
    assert rig.served[owners[0]] / rig.served[owners[1]] == pytest.approx(3, rel=0.04)


def test_being_idle_or_light_earns_no_right_to_shut_others_out(tokenizer):
    rig = Rig(tokenizer)
    rig.floods[HEAVY] = 16, 16, 16
    rig.step(300)
    rig.served.clear()
    rig.floods[LIGHT] = 16, 16, 16
    rig.step(300)
    assert rig.served[LIGHT] / rig.served[HEAVY] == pytest.approx(1, rel=0.15)


@pytest.mark.parametrize("limits", [{"max_running": 4}, {"blocks": 32}])
def test_the_owner_that_holds_most_gives_way_to_a_newcomer_and_still_finishes(tokenizer, limits):
    rig = Rig(tokenizer, **limits)
    small = rig.send(SchedulingParams("small"), 4, 40)
    for _ in range(3):
        rig.send(HEAVY, 32, 60)
    rig.step(4)
    before = len(rig.times[small])
    newcomer = rig.send(LIGHT, 20, 4)
    rig.step()
    assert (len(rig.times[newcomer]), len(rig.times[small]), rig.engine.scheduler.preemptions) == (
        1,
        before + 1,
        1,
    )
    while rig.open:
        rig.step()
    assert rig.served[HEAVY] == 3 * (32 + 60)


def test_streams_cannot_take_the_whole_budget(tokenizer):
    rig = Rig(tokenizer, budget=16, max_running=128)
    rig.floods[HEAVY] = 32, 2, 100
    rig.step(30)
    assert rig.first_token_seconds(rig.send(LIGHT, 4, 1)) < 0.2


def test_a_second_request_does_not_wait_for_the_first_beside_many_small_owners(tokenizer):
    rig = Rig(tokenizer, max_running=32, blocks=2048, budget=512)
    for number in range(12):
        rig.send(SchedulingParams(str(number)), 2, 100)
    for prompt in (700, 2, 2, 2):
        rig.send(LIGHT, prompt, 50)
    rig.step(4)
    assert rig.first_token_seconds(rig.send(LIGHT, 4, 1)) < 0.2


def test_a_newcomer_gets_a_place_however_far_a_third_owner_is_ahead(tokenizer):
    rig = Rig(tokenizer, budget=512)
    for _ in range(7):
        rig.send(HEAVY, 4, 200)
    rig.first_token_seconds(rig.send(SchedulingParams("flex", 1 / 8), 500, 200))
    assert rig.first_token_seconds(rig.send(LIGHT, 4, 1)) < 0.2


def test_small_requests_pass_one_that_does_not_fit_but_not_for_ever(tokenizer):
    rig = Rig(tokenizer, blocks=64)
    rig.first_token_seconds(rig.send(HEAVY, 80, 60))
    large = rig.send(SchedulingParams("large"), 240, 1)
    assert rig.first_token_seconds(rig.send(LIGHT, 4, 1)) < 0.2
    rig.floods[LIGHT] = 4, 16, 16
    rig.first_token_seconds(large)
    assert rig.served[LIGHT] < 5000


def test_a_tight_first_token_target_does_not_make_prompts_crawl_beside_many_streams(tokenizer):
    rig = Rig(tokenizer, max_running=64, targets=(0.4, None))
    for number in range(32):
        rig.send(SchedulingParams(str(number), may_wait=True), 2, 100)
    rig.step(20)
    assert rig.first_token_seconds(rig.send(SchedulingParams("new", may_wait=True), 100, 1)) < 1.2


def test_the_first_lane_goes_first_and_a_weightier_flow_before_a_lighter(tokenizer):
    rig = Rig(tokenizer, budget=16)
    schedulings = (
        SchedulingParams("d", priority="low"),
        SchedulingParams("c", 1 / 8),
        SchedulingParams("b"),
        SchedulingParams("a", 8),
        SchedulingParams("r", priority="high"),
    )
    names = [rig.send(scheduling, 16, 1) for scheduling in schedulings]
    assert sorted(names, key=rig.first_token_seconds) == names[::-1]


def test_the_spare_lane_takes_only_rows_that_cost_nothing(tokenizer):
    rig, spare = Rig(tokenizer), SchedulingParams("night", priority="low")
    rig.floods[spare] = 16, 16, 16
    rig.step(20)
    assert len(rig.engine.scheduler.running) == 8
    stream = rig.send(LIGHT, 4, 30)
    rig.step(30)
    assert len(rig.times[stream]) == 30
    assert max(rig.engine.model.step_sizes[-30:]) == 4
    rig.step(3)
    assert rig.engine.model.step_sizes[-1] >= 8


@pytest.mark.parametrize("noise", [0, 0.2])
def test_a_stream_keeps_its_target_beside_a_long_prompt(tokenizer, noise):
    chance, target = random.Random(0), 0.07
    rig = Rig(
        tokenizer,
        targets=(None, target),
        seconds_for=lambda chunks: seconds_for(chunks) * chance.uniform(1, 1 + noise),
    )
    alone = rig.first_token_seconds(rig.send(HEAVY, 600, 1))
    stream = rig.send(LIGHT, 8, 400)
    rig.step(5)
    beside = rig.first_token_seconds(rig.send(HEAVY, 600, 1))
    gaps = sorted(later - earlier for earlier, later in pairwise(rig.times[stream]))
    assert target / 2 < gaps[len(gaps) * 95 // 100] <= target
    assert beside < 2 * alone


def test_a_target_that_cannot_be_met_slows_prompts_but_does_not_stop_them(tokenizer):
    rig = Rig(tokenizer, targets=(None, 0.001))
    stream = rig.send(LIGHT, 4, 200)
    rig.step(5)
    rig.first_token_seconds(rig.send(HEAVY, 100, 1))
    assert len(rig.times[stream]) <= 5 + 100 + 1


def test_what_would_be_late_is_refused_at_once_and_what_is_taken_is_in_time(tokenizer):
    rig, taken, late = Rig(tokenizer, targets=(2.0, None)), [], []
    rig.send(HEAVY, 100, 8)
    rig.step(12)
    for _ in range(40):
        try:
            taken.append(rig.send(HEAVY, 50, 8))
        except TooLateError as error:
            late.append(error.seconds)
    assert 5 <= len(taken) < 15
    assert 0 < max(late) < 1
    patient, light = rig.send(SchedulingParams("heavy", 1 / 8, may_wait=True), 50, 8), rig.send(LIGHT, 50, 8)
    assert rig.first_token_seconds(light) < 1
    assert max(map(rig.first_token_seconds, taken)) < 2.0 * 1.25
    rig.first_token_seconds(patient)
    rig.step(20)
    assert (rig.engine.request_count, rig.engine.has_work) == (0, False)


def test_a_wait_for_blocks_counts_toward_the_target(tokenizer):
    rig = Rig(tokenizer, targets=(1.0, None), blocks=40)
    rig.send(HEAVY, 50, 100)
    rig.step(5)
    with pytest.raises(TooLateError):
        rig.send(HEAVY, 110, 40)


def test_a_prompt_too_long_for_the_target_is_served_when_it_need_not_wait(tokenizer):
    rig = Rig(tokenizer, targets=(0.5, None))
    for _ in range(2):
        assert rig.first_token_seconds(rig.send(LIGHT, 300, 1)) > 0.5
