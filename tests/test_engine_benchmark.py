"""Which servers `benchmarks.engines` runs, and how it judges them, with stand-ins of set speeds."""

import math
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from benchmarks import rounds
from benchmarks.bandwidth import bytes_for_a_token
from benchmarks.engines import meets_ratios
from benchmarks.workloads import WORKLOADS, Workload
from saltgate.engine.config import EngineConfig
from saltgate.engine.loading.source import ModelSource

SPEEDS = {
    "saltgate-int8": 200,
    "openvino-int8": 100,
    "openvino-fp16": 60,
    "llama-q8_0": 30,
    "vllm-bf16": None,
}


@pytest.fixture
def compare(monkeypatch, tmp_path):
    running, most_running = set(), []

    @contextmanager
    def serving(name, _):
        if not SPEEDS[name]:
            raise SystemExit("it did not start")
        running.add(name)
        most_running.append(len(running))
        yield name
        running.remove(name)

    def compare(deadline):
        contenders = SimpleNamespace(model="any", serving=serving)
        comparison = rounds.Comparison(
            contenders, list(SPEEDS), WORKLOADS, tmp_path, lambda: 1, skip_below=0.5, peers_decode_long=False
        )
        comparison.run(3, deadline)
        assert (running, max(most_running), comparison.failed) == (set(), 3, ["vllm-bf16"])
        return {name: [len(runs.get(one, ())) for one in SPEEDS] for name, runs in comparison.runs.items()}

    monkeypatch.setattr(Workload, "run", lambda _, server, *__, **___: SPEEDS[server])
    monkeypatch.setattr(rounds, "_SETTLING_SECONDS", 0)
    return compare


def test_slow_peers_sit_out_and_are_stopped_and_a_failure_loses_no_other_figure(compare):
    assert compare(math.inf) == {
        "prefill": [3, 3, 1, 1, 0],
        "decode": [3, 1, 1, 1, 0],
        "long-prefill": [3, 3, 1, 0, 0],
        "chat": [3, 3, 1, 0, 0],
        "long-decode": [3, 0, 0, 0, 0],
    }


def test_past_the_deadline_only_the_first_round_is_run(compare):
    assert [counts[0] for counts in compare(-math.inf).values()] == [1] * len(WORKLOADS)


def test_int8_is_judged_by_the_best_peer_and_bfloat16_only_with_its_instructions():
    speeds = {"saltgate-int8": 150, "saltgate-bf16": 50, "vllm-bf16": 60, "openvino-int8": 100}
    assert meets_ratios({"prefill": speeds}, has_bfloat16=False)
    assert not meets_ratios({"prefill": speeds}, has_bfloat16=True)
    assert not meets_ratios({"prefill": speeds | {"llama-q8_0": 101}}, has_bfloat16=False)


def test_each_token_of_context_adds_its_int8_keys_and_values_to_the_bytes_read(tiny_model):
    source = ModelSource(EngineConfig(model=str(tiny_model), device="cpu", threads=1))
    added = bytes_for_a_token(source, 1100) - bytes_for_a_token(source, 100)
    assert added == 10 * source.plan.page_bytes(100, source.placement.kv_formats)["full"] > 0
