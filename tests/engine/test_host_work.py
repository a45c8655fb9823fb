"""What a step costs the host of a GPU, counted with a stand-in for the device."""

import sys
import tracemalloc
from functools import cache

import pytest
import torch
from msgspec.structs import replace

from harness.checkpoints import write_checkpoint
from harness.heads import write_head
from saltgate.engine import LLM, SamplingParams
from saltgate.engine.devices import placement
from saltgate.engine.distributed.framing import frame
from saltgate.engine.grammar import matcher
from saltgate.engine.messages import Delta, Generate
from saltgate.engine.scheduler import scheduler
from saltgate.engine.speculation.growing_text import MOST_SCANNED
from tests.support.device import StandInDevice
from tests.support.engines import ScriptedEngine

EXACT = {"device": "cpu", "dtype": "float32", "quantization": "none", "threads": 1, "max_num_seqs": 12}
PLAIN = SamplingParams(max_tokens=24, temperature=0, ignore_eos=True)
PENALIZED = replace(PLAIN, repetition_penalty=1.05, frequency_penalty=0.01, logit_bias={97: 30}, min_tokens=9)
GRAMMAR = 'start: "abc"+'
REQUESTS = {
    "plain": Generate("r", [], replace(PLAIN, logit_bias={97: 30}, logprobs=2), b""),
    "penalties": Generate("r", [], PENALIZED, b""),
    "grammar": Generate("r", [], replace(PLAIN, min_tokens=24, ignore_eos=False), b"", grammar=GRAMMAR),
    "bad words": Generate("r", [], PENALIZED, b"", bad_words=[[97] * 20]),
}


@pytest.fixture(autouse=True)
def masks_are_in_time(monkeypatch):
    monkeypatch.setattr(matcher, "MASK_WAIT_SECONDS", 60)
    monkeypatch.setattr(matcher, "_SLOW_MASK_SECONDS", 60)


def on_stand_in(model, device=None, **settings):
    device = device or StandInDevice()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(placement, "select_kernels", lambda *_: device)
        core = LLM(model, **EXACT | {"max_num_batched_tokens": 32, "speculative": "off"} | settings)._core
    core._works_ahead = True
    if core._speculator:
        core._speculator._free_rows = core._speculator.drafter._free_rows = 64
        core._speculator.drafter.cost /= 50
    return core, device


@pytest.fixture(scope="module")
def engines(tiny_model):
    return cache(lambda speculative: on_stand_in(tiny_model, speculative=speculative, kv_cache_tokens=512))


def run(core, device, *requests):
    """Each request's tokens, the last event, and each step's counts, with whether the next had started."""
    for request in requests:
        core.add(request)
    events, steps = [], []
    while core.request_count or core._steps:
        with device.watching() as counts:
            events += core.step()
        steps.append({name: counts[name] for name in ("waits", "launches", "replays", "recordings")})
        steps[-1]["overlaps"] = bool(core._steps)
    deltas = [one for one in events if isinstance(one, Delta)]
    tokens = [[one.token_ids for one in deltas if one.request_id == own.request_id] for own in requests]
    return tokens, events[-1], steps


def test_the_stand_in_sees_each_way_to_wait():
    device, x = StandInDevice(), torch.ones(3)
    for read in (x.tolist, x.numpy, x.nonzero, lambda: x[x > 0], lambda: bool(x[0]), lambda: x.to("cpu")):
        with torch.inference_mode(), device.watching() as counts:
            read()
        assert counts["waits"]


@pytest.mark.parametrize("name", REQUESTS)
def test_each_step_is_replayed_overlaps_the_next_and_waits_once(engines, tiny_model, name):
    request = replace(REQUESTS[name], prompt=list(b"abc" * 5))
    tokens, _, steps = run(*engines("off"), request)
    assert tokens == run(LLM(tiny_model, **EXACT, speculative="off")._core, StandInDevice(), request)[0]
    assert {(one["waits"], one["recordings"]) for one in steps} == {(1, 0)}
    assert {(one["replays"], one["overlaps"]) for one in steps[1:-1]} == {(1, True)}


@pytest.mark.parametrize("name", REQUESTS)
def test_a_step_waits_once_however_many_drafts_are_accepted(engines, name):
    request = replace(REQUESTS[name], prompt=list(b"abc" * 5 + b"a" * 15))
    tokens, end, steps = run(*engines("ngram"), request)
    assert tokens == run(*engines("off"), request)[0]
    assert end.accepted_tokens >= len(steps) / 2
    assert {(one["waits"], one["recordings"]) for one in steps} == {(1, 0)}
    assert sum(one["replays"] for one in steps) == len(steps)


def test_steps_overlap_while_a_drafter_finds_nothing(engines):
    _, end, steps = run(*engines("ngram"), Generate("r", [1], replace(PLAIN, repetition_penalty=100), b""))
    assert end.drafted_tokens == 0
    assert all(one["overlaps"] for one in steps[:-1])


def test_a_draft_model_adds_one_wait_for_each_of_its_steps(tiny_model):
    core, device = on_stand_in(
        tiny_model, speculative="draft", draft_model=str(tiny_model), kv_cache_tokens=512
    )
    sampling = replace(PLAIN, temperature=1, top_p=0.9, n=2, max_tokens=12, presence_penalty=1)
    _, end, steps = run(core, device, Generate("r", [1, 2, 3], sampling, b""))
    assert end.accepted_tokens > 10
    assert sum(one["waits"] for one in steps) == sum(one["replays"] for one in steps)


def test_a_head_adds_one_wait_for_each_of_its_steps(tiny_model, tmp_path):
    head = write_head(tmp_path, token_ids=[97])
    core, device = on_stand_in(tiny_model, speculative="eagle3", draft_model=str(head), kv_cache_tokens=512)
    core._speculator.lookup = None
    sampling = replace(PLAIN, temperature=1, n=2, logit_bias={97: 100})
    _, end, steps = run(core, device, Generate("r", [1, 2, 3], sampling, b""))
    assert end.accepted_tokens == end.drafted_tokens > 30
    assert sum(one["waits"] for one in steps) == sum(one["replays"] for one in steps)
    assert not any(one["recordings"] for one in steps)


def test_launches_do_not_grow_with_the_streams(engines):
    def most_launches(streams):
        kinds = [REQUESTS["penalties"], REQUESTS["grammar"]] * streams
        requests = [replace(one, request_id=str(at), prompt=[1]) for at, one in enumerate(kinds)]
        return max(one["launches"] for one in run(*engines("off"), *requests)[2][1:])

    assert most_launches(6) <= most_launches(1) + 1  # for leaving out the padding


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_moe", "qwen3_5_text"])
def test_padded_steps_of_mixed_traffic_give_the_same_tokens(tmp_path, family):
    model = write_checkpoint(tmp_path, family=family)
    requests = [
        replace(one, request_id=name, prompt=list(b"abc" * (1 + 5 * at)))
        for at, (name, one) in enumerate(REQUESTS.items())
    ]
    tokens, _, steps = run(*on_stand_in(model, speculative="ngram", kv_cache_tokens=512), *requests)
    assert tokens == run(LLM(model, **EXACT, speculative="off")._core, StandInDevice(), *requests)[0]
    assert sum(one["replays"] for one in steps) == len(steps)


class _WithoutModel(StandInDevice):
    """Its steps compute nothing, so a long prompt is quick, and all that is left is the host's."""

    def attention(self, queries, *_):
        return queries.flatten(1)

    def recorder(self):
        return lambda step: (step().zero_(), lambda: None)


@pytest.mark.parametrize("speculative", ["off", "ngram"])
def test_the_hosts_work_in_a_step_does_not_grow_with_the_context(tmp_path, speculative):
    model = write_checkpoint(
        tmp_path, max_position_embeddings=2**16, num_hidden_layers=1, intermediate_size=16
    )
    settings = {"speculative": speculative, "kv_cache_tokens": 2**16, "max_num_batched_tokens": 4096}
    core, device = on_stand_in(model, _WithoutModel(), **settings)
    forward, sent = core._runner.forward, []
    core._runner.forward = lambda embeddings, indices: sent.append(indices) or forward(embeddings, indices)

    def costs(length):
        """Of a usual step: calls, memory at its peak, bytes to the device, and bytes to another rank."""
        sampling = replace(PENALIZED, max_tokens=1000)
        core.add(Generate("r", [*b"abc"] * (length // 3), sampling, b"%d" % length, grammar=GRAMMAR))
        while core._generations["r"].output_tokens < 40:
            core.step()
        steps = []
        for _ in range(9):
            with device.watching() as counts:
                core.step()
            steps.append((*_traced(core.step), counts["bytes"], len(frame(sent[-1]))))
        core.abort("r")
        core.step()
        return [sorted(column)[4] for column in zip(*steps, strict=True)]

    for short, long in zip(costs(MOST_SCANNED + 800), costs(7 * MOST_SCANNED), strict=True):
        assert long <= 1.25 * short


def _traced(job):
    calls = [0]
    sys.setprofile(lambda *_: calls.append(calls.pop() + 1))
    tracemalloc.start()
    try:
        job()
        return calls[0], tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        sys.setprofile(None)


def test_a_long_prompt_that_does_not_fit_is_not_looked_up_at_every_step(tokenizer, monkeypatch):
    monkeypatch.setattr(scheduler, "_LOOKED_UP_A_STEP", 4)
    engine, looked_up = ScriptedEngine(tokenizer, lambda _: 97, max_running=1), []
    find = engine.caches.resume_point_of
    engine.caches.resume_point_of = lambda one: looked_up.append(one.request_id) or find(one)
    engine.add(Generate("running", [1], SamplingParams(max_tokens=25), b""))
    engine.add(Generate("waiting", [1] * 40, SamplingParams(max_tokens=1), b""))
    engine.run_to_end()
    assert (looked_up.count("waiting"), engine.model.step_sizes) == (3 + 1, [1] * 25 + [40])
