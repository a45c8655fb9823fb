"""Whole models, which must give the same bits wherever their weights are."""

import pytest
import torch

from harness.checkpoints import write_checkpoint
from saltgate.engine import LLM, ModelError, SamplingParams
from saltgate.engine.messages import Generate
from saltgate.engine.offloading import offloader
from saltgate.engine.offloading.memory import PinnedMemory
from tests.engine.test_host_work import EXACT, on_stand_in, run
from tests.support.offloading import offloadable_gib, offloader_of

SETTINGS = {"device": "cpu", "threads": 1, "kv_cache_tokens": 512, "speculative": "off"}
PROMPT = list(b"Salt is mined, or won from the sea. ")
# One token over and over favours a few experts.
REPETITIVE = SamplingParams(max_tokens=70, temperature=0, logit_bias={97: 100}, logprobs=3)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """An expert has 3 matrices of 64 by 64, which no format pads."""
    return write_checkpoint(tmp_path_factory.mktemp("mixture"), family="granitemoe", intermediate_size=64)


def logprobs_of(llm):
    return llm.generate([PROMPT], REPETITIVE)[0].choices[0].logprobs


@pytest.mark.parametrize(
    "form", [{"quantization": "int8"}, {"quantization": "none", "dtype": "float32"}], ids=["int8", "float32"]
)
def test_experts_follow_the_routing_and_no_bit_changes(mixture, form):
    size = 0.75 * offloadable_gib(mixture, **SETTINGS, **form)["experts"]
    llm = LLM(mixture, cpu_offload_gb=size, **SETTINGS, **form)
    assert "GiB offloaded to a mapped file (4 of 16 experts resident)" in llm.description
    assert logprobs_of(llm) == logprobs_of(resident := LLM(mixture, **SETTINGS, **form))
    placed = offloader_of(llm).placed
    assert placed.swaps
    for expert, reads in zip(placed.experts, placed.reads, strict=True):
        assert not expert.is_resident or reads > REPETITIVE.max_tokens / 3
    assert llm._core._runner._graphs._by_size.keys() == resident._core._runner._graphs._by_size.keys()


def test_a_step_reads_only_its_chosen_experts(mixture):
    llm = LLM(mixture, cpu_offload_gb=offloadable_gib(mixture, **SETTINGS)["experts"], **SETTINGS)
    assert "(0 of 16 experts resident)" in llm.description
    llm.generate([[1]], SamplingParams(max_tokens=20, ignore_eos=True))
    steps, layers, chosen = 20, 2, 3
    assert llm._core.offloaded_bytes_read() == steps * layers * chosen * 3 * 64 * 64


def test_a_dense_model_offloads_its_mlps_and_then_its_attention(tiny_model):
    sizes, expected = offloadable_gib(tiny_model, **SETTINGS), logprobs_of(LLM(tiny_model, **SETTINGS))
    for size, has_attention in ((sizes["feed_forward"] / 2, False), (sum(sizes.values()), True)):
        llm = LLM(tiny_model, cpu_offload_gb=size, **SETTINGS)
        assert logprobs_of(llm) == expected
        a_step = llm._core.offloaded_bytes_read() / REPETITIVE.max_tokens / 2**30
        assert size <= a_step < size * 1.1
        assert (a_step > sizes["feed_forward"] * 1.1) == has_attention


@pytest.mark.parametrize(
    ("size", "cause"), [(1, r"at most 0.\d+ GiB"), (-1, "from 0 up"), (float("nan"), "from 0 up")]
)
def test_a_size_that_cannot_be_offloaded_is_refused(tiny_model, size, cause):
    with pytest.raises(ModelError, match=cause):
        LLM(tiny_model, cpu_offload_gb=size, **SETTINGS)


def test_on_a_gpu_steps_are_replayed_and_swaps_wait_for_nothing(mixture, monkeypatch):
    request = Generate("r", [97], REPETITIVE, b"")
    expected, _, resident_steps = run(*on_stand_in(mixture, kv_cache_tokens=512), request)
    size = 0.75 * offloadable_gib(mixture, **EXACT)["experts"]
    monkeypatch.setattr(offloader, "MappedMemory", lambda _: PinnedMemory(0, torch.device("cpu")))
    core, device = on_stand_in(mixture, kv_cache_tokens=512, cpu_offload_gb=size)
    placed = core._runner.model.offloader.placed
    swaps = placed.swaps
    tokens, _, steps = run(core, device, request)
    assert (tokens, placed.swaps > swaps) == (expected, True)
    for name in ("waits", "replays", "recordings", "overlaps"):
        assert [one[name] for one in steps] == [one[name] for one in resident_steps]


@pytest.mark.own_network
def test_each_rank_offloads_its_own_part(mixture):
    settings = SETTINGS | {"tensor_parallel_size": 2, "quantization": "none", "dtype": "bfloat16"}
    llm = LLM(mixture, cpu_offload_gb=offloadable_gib(mixture, **settings)["experts"] / 2, **settings)
    assert "(8 of 16 experts resident)" in llm.description
    assert logprobs_of(llm) == logprobs_of(LLM(mixture, **settings))
    assert offloader_of(llm).placed.swaps
