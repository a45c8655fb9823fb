"""NaN or infinity in a model fails the request that met it, and no other."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from harness.checkpoints import write_checkpoint
from saltgate.engine import LLM, ModelError, SamplingParams
from saltgate.engine.config import EngineConfig
from saltgate.engine.formats.int8 import to_int8
from saltgate.engine.kernels.cpu.kernels import instruction_sets
from saltgate.engine.llm import load_engine
from saltgate.engine.messages import Delta, Failed, Finished, Generate, PromptLogprobs, Started
from tests.support.kernels import TRITON_DEVICE

POISON = 7
ON_CPU = {"device": "cpu", "threads": 1, "kv_cache_tokens": 512}


def poisoned(model, folder, name, index, value):
    shutil.copytree(model, folder)
    tensors = load_file(folder / "model.safetensors")
    tensors[name][index] = value
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    """It breaks once it reads one token."""
    folder = tmp_path_factory.mktemp("poisoned") / "model"
    return poisoned(tiny_model, folder, "model.embed_tokens.weight", (POISON, 3), torch.nan)


def run(core, *requests):
    for request in requests:
        core.add(request)
    events = []
    while core.request_count:
        events += core.step()
    return [[one for one in events if one.request_id == request.request_id] for request in requests]


def tokens_of(events):
    assert isinstance(events[-1], Finished)
    return [token for one in events if isinstance(one, Delta) for token in one.token_ids]


@pytest.mark.parametrize("quantization", ["none", "int8"])
@pytest.mark.parametrize(
    "settings",
    [{"kernels": name} for name in ("reference", *instruction_sets())]
    + [{"speculative": name} for name in ("off", "ngram", "draft")],
    ids=str,
)
def test_only_that_request_fails(model, settings, quantization):
    draft = model if settings.get("speculative") == "draft" else None
    core = load_engine(
        EngineConfig(model=model, quantization=quantization, draft_model=draft, **ON_CPU, **settings)
    )
    free = SamplingParams(max_tokens=20, temperature=0, ignore_eos=True, logit_bias={POISON: -100})
    sound = Generate("sound", [1, 2, 3] * 5, free, b"a")
    expected = tokens_of(*run(core, sound))
    for temperature in (0, 1):
        sampling = {"max_tokens": 9, "temperature": temperature, "n": 3, "logprobs": 2}
        at_once = Generate("at once", [1, POISON, 2] * 7, SamplingParams(**sampling), b"b")
        later = Generate("later", [1, 2] * 9, SamplingParams(**sampling, logit_bias={POISON: 100}), b"b")
        first, beside, second = run(core, at_once, sound, later)
        assert [type(one) for one in first] == [Failed]
        assert isinstance(second[-1], Failed)
        assert tokens_of(beside) == expected
    assert tokens_of(*run(core, Generate("after", sound.prompt, free, b"c"))) == expected
    assert all(pool.free_blocks == pool.block_count for pool in core.scheduler.caches.pools)


def test_an_echo_fails_at_the_chunk_that_has_no_numbers(model):
    core = load_engine(EngineConfig(model=model, max_num_batched_tokens=16, **ON_CPU))
    [events] = run(
        core, Generate("r", [1] * 20 + [POISON] + [1] * 40, SamplingParams(echo=True, logprobs=0), b"")
    )
    assert [type(one) for one in events] == [PromptLogprobs, Started, Failed]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    "settings",
    [{"quantization": "int8"}, {"quantization": "none", "dtype": "bfloat16", "kv_cache_dtype": "int8"}],
    ids=str,
)
def test_no_kernel_turns_it_into_a_number_on_the_way(tmp_path, settings, value):
    whole = write_checkpoint(tmp_path / "whole", family="qwen2")
    names = [
        name for name in load_file(whole / "model.safetensors") if ".0." in name or ".layers" not in name
    ]
    for name in (one for one in names if "embed" not in one):
        llm = LLM(poisoned(whole, tmp_path / name, name, 1, value), **ON_CPU, **settings)
        with pytest.raises(ModelError, match="not a number"):
            pytest.fail(f"{name}: {llm.generate([[1, 2, 3]], SamplingParams(max_tokens=1))}")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_tritons_int8_product_passes_it_on():
    triton = pytest.importorskip("saltgate.engine.kernels.triton")
    product = triton.TritonKernels(TRITON_DEVICE).int8_product(
        to_int8(torch.randn(32, 128).to(TRITON_DEVICE))
    )
    rows = torch.randn(2, 128).to(TRITON_DEVICE)
    rows[0, 70] = torch.nan
    assert product(rows).isnan().all(1).tolist() == [True, False]


def test_a_broken_draft_model_changes_nothing(tiny_model, tmp_path):
    draft = poisoned(tiny_model, tmp_path / "draft", "model.norm.weight", 0, torch.nan)
    helped, alone = (LLM(tiny_model, draft_model=one, **ON_CPU) for one in (draft, None))
    helped._core._speculator.drafter.cost = 0.01  # so that it is asked
    sampling = SamplingParams(max_tokens=30, seed=1, ignore_eos=True)
    assert helped.generate([[1, 2]], sampling)[0].choices == alone.generate([[1, 2]], sampling)[0].choices
    assert helped.generate([[1, 2]], SamplingParams(max_tokens=30))[0].drafted_tokens == 0
