"""What a pipeline's micro-batches hold, with a scripted model."""

import random
from collections import Counter

import pytest

from saltgate.engine import SamplingParams
from saltgate.engine.messages import Allowance, Delta, Generate, SchedulingParams
from tests.engine.test_scheduler_properties import expected_reply, fair_guess, next_token
from tests.engine.test_tiers import HOUR_MS, flood, reused, submit
from tests.support.engines import KINDS, ScriptedDrafter, ScriptedEngine


@pytest.fixture
def start(tokenizer):
    return lambda **settings: ScriptedEngine(
        tokenizer, lambda _: ord("a"), **{"blocks": 512, "max_running": 32, "stages": 2} | settings
    )


def add(engine, name, prompt_length=1, max_tokens=200, **scheduling):
    sampling, scheduling = SamplingParams(max_tokens=max_tokens), SchedulingParams(**scheduling)
    engine.add(Generate(str(name), [7] * prompt_length, sampling, str(name).encode(), scheduling=scheduling))


def run(engine, steps):
    for _ in range(steps):
        engine.step()


def in_flight(engine):
    return [step.scheduled.chunks for step in engine._steps]


@pytest.mark.parametrize("stages", [2, 3, 4])
def test_streams_are_spread_evenly_also_after_one_micro_batch_has_lost_its_own(start, stages):
    engine = start(stages=stages)
    for name in range(24):
        add(engine, name)
    run(engine, 3 * stages)
    assert list(map(len, in_flight(engine))) == [24 // stages] * stages
    for chunk in in_flight(engine)[0][:stages]:
        engine.abort(chunk.sequence.request_id)
    run(engine, 3 * stages)
    assert list(map(len, in_flight(engine))) == [24 // stages - 1] * stages
    lengths = [one.output_length for one in engine.scheduler.running]
    assert max(lengths) - min(lengths) <= 2


def test_the_chunks_of_one_prompt_follow_each_other_through_the_stages(start):
    engine = start(stages=3)
    add(engine, "long", 1000)
    run(engine, 1)
    assert [(one.start, one.stop) for [one] in in_flight(engine)] == [(64, 128), (128, 192), (192, 256)]


def test_a_prompt_that_would_fit_one_step_is_divided_so_that_no_stage_idles(start):
    engine = start(budget=256)
    add(engine, "prompt", 128, max_tokens=1)
    engine.run_to_end()
    assert engine.model.step_sizes == [32, 24, 18, 16, 16, 16, 6]


def test_pages_are_not_loaded_into_blocks_that_an_aborted_micro_batch_has_yet_to_write(start, tmp_path):
    engine = start(blocks=12, folder=tmp_path)
    reused(engine, new=(32, HOUR_MS))
    flood(engine)
    add(engine, "aborted", 47, max_tokens=1)
    engine.step()
    engine.abort("aborted")
    submit(engine, max_tokens=3)
    engine.scheduler.schedule()
    [sequence] = engine.scheduler.running
    assert engine.tiers.transfers._held_loads[-1] == [sequence.load]
    assert engine.run_to_end()[-1].reused_tokens == 32  # the model checks all that it reads
    assert engine.holds_nothing


@pytest.mark.parametrize(("earlier", "expected"), [(0.02, 0.06), (0.005, 0.03)])
def test_a_step_takes_as_long_as_a_round_at_the_pace_of_the_slowest_stage(start, earlier, expected):
    engine, noted = start(stages=3, seconds_for=lambda chunks: 0.01), []
    engine.model.earlier_stages.slowest_seconds = earlier
    engine.scheduler.limits.note_step = lambda size, seconds: noted.append(seconds)
    for name in range(3):
        add(engine, name)
    run(engine, 9)
    assert noted == pytest.approx([expected] * 9)


@pytest.mark.parametrize(
    ("targets", "priority", "most"), [((None, 0.03), "normal", 14), ((None, None), "low", 4)]
)
def test_a_prompt_is_cut_short_for_a_stream_that_is_in_another_micro_batch(start, targets, priority, most):
    engine = start(
        targets=targets, seconds_for=lambda chunks: sum(one.stop - one.start for one in chunks) / 1000
    )
    add(engine, "earlier", 200, max_tokens=1)
    engine.run_to_end()
    add(engine, "stream")
    run(engine, 20)
    engine.model.step_sizes.clear()
    add(engine, "prompt", 500, priority=priority, may_wait=True)
    run(engine, 40)
    assert 1 < max(engine.model.step_sizes) <= most


@pytest.mark.parametrize("kind", KINDS)
def test_replies_are_right_through_pauses_leases_purges_and_aborts(tokenizer, tmp_path, kind):
    seen = Counter()
    for seed in range(6):
        chance = random.Random(seed)
        engine = ScriptedEngine(
            tokenizer,
            lambda sequence: next_token(sequence.tokens, sequence.choice),
            blocks=chance.randint(9, 16),
            budget=chance.choice([3, 16]),
            folder=tmp_path / str(seed),
            drafter=ScriptedDrafter(fair_guess) if seed % 2 else None,
            stages=2 + seed % 3,
            **KINDS[kind],
        )
        stem, prompts, events, epochs = chance.choices(b"ab", k=20), {}, [], Counter()
        for move in chance.choices(["submit", "allow", "abort", "purge", "step"], [12, 12, 3, 1, 72], k=300):
            owner, recent = chance.choice("abc"), list(prompts)[-6:]
            if move == "submit":
                prompt = stem[: chance.randint(2, 20)]
                whose = {"salt": f"{owner}{epochs[owner]}".encode(), "owner": (owner, epochs[owner])}
                limits = {"max_tokens": 12, "allowance": Allowance(chance.randint(2, 14), final=False)}
                prompts[submit(engine, prompt, new=(len(prompt), HOUR_MS), **whose, **limits)] = prompt
            elif move == "allow" and recent:
                engine.allow(chance.choice(recent), Allowance(12, final=True))
            elif move == "abort" and recent:
                events += engine.abort(chance.choice(recent))
            elif move == "purge":
                epochs[owner] += 1
                engine.purge(epochs)
            else:
                events += engine.step()
                seen["loading"] += any(one.load for one in engine.scheduler.running)
                seen["paused"] += any(one.paused for one in engine._generations.values())
        for name in prompts:
            engine.allow(name, Allowance(12, final=True))
        events += engine.run_to_end()
        assert engine.holds_nothing
        for name, prompt in prompts.items():
            *before, end = (one for one in events if one.request_id == name)
            tokens = [one.token_ids[0] for one in before if isinstance(one, Delta)]
            expected = expected_reply(Generate(name, prompt, SamplingParams(max_tokens=12), b""), 0, 0)
            assert tokens == (expected[: len(tokens)] if end.aborted else expected)
            assert end.output_tokens == len(tokens)
            assert not tokens or end.reused_tokens + end.computed_prompt_tokens == len(prompt)
        seen["preempted"] += engine.scheduler.preemptions
    assert all(seen[case] for case in ("loading", "paused", "preempted")), seen
