"""`benchmarks.gpu` needs a GPU to measure, but its steps can be tried on any machine, with tiny models."""

import itertools
import math
import os
import signal
import sys
from functools import partial
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from click.testing import CliRunner

pytest.importorskip("triton")
from benchmarks.gpu import __main__ as command
from benchmarks.gpu import limits, models, offloading, peers, replies, speeds, traffic
from benchmarks.gpu.client import Client
from benchmarks.gpu.results import Check, Failure, Speed, Unfinished, is_fault
from benchmarks.gpu.steps import Step, results_of
from benchmarks.gpu.workloads import MIXED_SAMPLINGS, Workload
from saltgate.engine.config import EngineConfig
from saltgate.engine.kernels.reference.kernels import Kernels
from saltgate.engine.runtime.pages import DevicePages

SHAPE = models.Shape(64, 256, 2, 2, 1, 32, 320)
FAMILIES = {model.name: model for model in models.of_each_family(SHAPE, window=20)}
LLAMA = FAMILIES["llama"]._replace(settings={"quantization": "none", "kv_cache_tokens": 512})
DECODE, PREFILL = Workload("decode", (9, 9), steps=2), Workload("prefill", prompt=20)


def faults(results):
    return [str(one) for one in results if is_fault(one)]


@pytest.mark.parametrize(
    "model",
    [*FAMILIES.values(), *(LLAMA.in_formats(one) for one in ("int8", "fp8", "int4"))],
    ids=lambda model: model.name,
)
def test_a_model_with_random_weights_generates(model):
    client = Client(model, device="cpu", kv_cache_tokens=256)
    request = client.add([1, 2, 3], speeds.SamplingParams(max_tokens=1))
    client.finish_all()
    assert client.finished[request].output_tokens == 1


def test_right_passes_a_sound_model():
    results = list(replies.compare_replies(FAMILIES["qwen3_5_text"], "cpu", 32))
    assert (len(results), faults(results)) == (9, [])


def test_right_finds_pages_that_never_reach_the_device(monkeypatch):
    write = DevicePages.write
    monkeypatch.setattr(
        DevicePages,
        "write",
        lambda pages, blocks, given: write(pages, blocks, [bytes(len(one)) for one in given]),
    )
    found = faults(replies.compare_replies(FAMILIES["llama"], "cpu", 32))
    assert [one.partition(",")[0] for one in found] == ["from disk", "from RAM"]


def test_right_passes_an_offloaded_model():
    model = FAMILIES["mixtral"]._replace(config={"model_type": "mixtral"}).in_formats("int4")
    results = list(offloading.compare_offloaded(model, "cpu"))
    assert (len(results), faults(results)) == (3, [])


def test_alive_fills_the_cache_and_speculates():
    results = list(traffic.survive_traffic(LLAMA, "cpu", streams=8, reply_tokens=16))
    assert (sum(isinstance(one, Check) for one in results), faults(results)) == (5, [])


def test_fast_times_each_workload_and_keeps_a_profile(tmp_path):
    workloads = [
        DECODE,
        PREFILL,
        Workload("mixed", (30, 2, 5), samplings=MIXED_SAMPLINGS, steps=2),
        Workload("both", (9,), 20),
    ]
    results = list(speeds.time_engine(LLAMA, "cpu", workloads, 16, tmp_path))
    timed = [one for one in results if isinstance(one, Speed)]
    assert [one.workload for one in timed] == ["decode", "prefill", "mixed", "both", "both: their decode"]
    assert all(0 < one.rate < math.inf for one in timed)
    assert not faults(results)
    assert sorted(path.name for path in (tmp_path / "llama").iterdir()) == ["kernels.txt", "trace.json.gz"]


def test_the_work_of_a_step_is_that_of_llama_3_8b(tmp_path):
    model = models.LLAMA_8B._replace(shape=models.LLAMA_8B.shape._replace(vocab_size=320))
    model.write_checkpoint(tmp_path)
    source = models.RandomSource(
        EngineConfig(model=str(tmp_path), device="cpu", kernels="reference", quantization="none")
    )
    weights = 32 * sum(outputs * inputs for outputs, inputs in model.shape.matrices())
    assert weights == 6_979_321_856
    assert limits.decode_bytes(source, 16, 1, 0) == 2 * (weights + 320 * 4096)
    assert limits.prefill_operations(source, 1000) == 2 * (
        1000 * (weights + 32 * 2 * 4096 * 500) + 320 * 4096
    )


def test_transformers_is_timed(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    _, *timed = peers.time_transformers(LLAMA, "cpu", [DECODE, PREFILL])
    assert [(one.workload, one.rate > 0) for one in timed] == [("decode", True), ("prefill", True)]


def test_a_stand_in_for_vllm_is_timed_without_its_prefill(monkeypatch):
    vllm, clock = MagicMock(__version__="0", SamplingParams=SimpleNamespace), [0]
    vllm.LLM().generate = lambda _, sampling, **__: clock.append(clock[-1] + 3 + sampling.max_tokens)
    monkeypatch.setitem(sys.modules, "vllm", vllm)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(peers, "time", SimpleNamespace(perf_counter=lambda: clock[-1]))
    _, *timed = peers.time_vllm(LLAMA, [DECODE, PREFILL])
    assert [one.rate for one in timed] == [2, 20 / 4]


def test_a_step_that_raises_dies_or_hangs_is_reported():
    first, raised = results_of(Step("", partial(itertools.chain, ["so far"], None)), 600)
    assert (first, "TypeError" in raised.cause) == ("so far", True)
    assert list(results_of(Step("", partial(os._exit, 3)), 600)) == [
        Failure("its process ended with status 3")
    ]
    assert list(results_of(Step("", signal.pause), 0.01)) == [Unfinished(0.01)]


def test_the_command_goes_on_after_a_failure_and_reports_it(monkeypatch, tmp_path):
    def stand_in(step, seconds):
        ForkingPickler.dumps(step)
        engine = "transformers" if step.name.startswith("peer") else "Saltgate"
        return [Failure("a fault")] if step.name == "alive" else [Speed("8B", "decode", engine, 150)]

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "H100")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: SimpleNamespace(total_memory=80 * 10**9))
    monkeypatch.setattr(command, "why_unusable", lambda: None)
    monkeypatch.setattr(command, "select_kernels", lambda *_, **__: Kernels())
    monkeypatch.setattr(command, "results_of", stand_in)
    monkeypatch.setattr(command, "multiprocessing", MagicMock())
    result = CliRunner().invoke(command.main, ["--output", str(tmp_path)], catch_exceptions=False)
    assert result.exit_code == 1
    assert result.output.endswith("| 8B | decode | 150 | 150 |\n\nFailed: alive\nUnfinished: none\n")
    assert "fast: 8B fp8" in (tmp_path / "report.txt").read_text()
    assert CliRunner().invoke(command.main, ["--output", str(tmp_path), "--only", "right"]).exit_code == 0
