import json
import os
import subprocess
import sys
import weakref
from importlib.util import find_spec

import pytest
import torch

from harness.batches import BLOCKS, batch_of, state_batch_of
from harness.checkpoints import END
from saltgate.engine import LLM, SamplingParams
from saltgate.engine.devices import placement
from saltgate.engine.formats.fp8 import FP8, to_fp8
from saltgate.engine.formats.int4 import to_int4
from saltgate.engine.formats.int8 import to_int8
from saltgate.engine.formats.kv import KVTypes
from saltgate.engine.kernels.layout import KVShape, RoutingRule
from saltgate.engine.kernels.reference.kernels import Kernels
from tests.support.kernels import HAS_GPU, REFERENCE, TRITON_DEVICE
from tests.support.sweeps import sized

PRODUCTS = {"quantize_rows", "plain_product", "block_fp8_product", "int4_product", "int4_to_dense"}
OF_A_LAYER = {"add_rms_norm", "norm_heads", "gate", "rope_and_store", "paged_attention", "merge_parts"}
OF_A_LAYER |= {"add_and_scale", "scale_rows", "store_latents"}
OF_DELTA_NET = {"convolve", "token_by_token", "solve_chunks", "chunk_by_chunk"}
OF_AN_ENCODER = {"add_layer_norm", "activate", "rope_heads", "packed_attention"}
OF_EXPERTS = {"route", "count_experts", "group_pairs", "gate_pairs", "add_up_pairs", "add_gated"}
OF_SAMPLING = {"penalize", "probabilities", "draw"}
SMALLEST_SHARED_MEMORY = 99 * 1024  # of the GPUs that run sm_80 code


@pytest.fixture(autouse=True)
def needs_triton(missing):
    if find_spec("triton") is None:
        missing("Triton", "it exists only for Linux: pip install triton")


@pytest.fixture
def kernels(needs_triton):
    from saltgate.engine.kernels.triton import TritonKernels

    torch.manual_seed(0)
    return TritonKernels(TRITON_DEVICE)


def random(*shape):
    return torch.randn(shape).to(TRITON_DEVICE)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=2e-5)


def test_every_kernel_compiles(tmp_path, pytestconfig):
    settings = {"INTERPRET": "0", "CACHE_DIR": str(tmp_path), "DISABLE_LINE_INFO": "1"}
    env = {f"TRITON_{name}": value for name, value in settings.items()}
    env["DISABLE_PTXAS_OPT"] = sized("1", thorough="0")  # all that is checked is settled before that
    result = subprocess.run(
        [sys.executable, "-m", "tests.engine.kernels.compile_triton"],
        cwd=pytestconfig.rootpath,
        env=os.environ | env,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    reports = [json.loads(line) for line in result.stdout.splitlines()]
    for architecture in (80, 90):
        compiled = {
            one["kernel"] for one in reports if one["architecture"] == architecture and one["cubin_bytes"]
        }
        assert compiled == {*OF_SAMPLING, *OF_DELTA_NET, *PRODUCTS, *OF_A_LAYER, *OF_AN_ENCODER, *OF_EXPERTS}
    assert max(report["shared_bytes"] for report in reports) <= SMALLEST_SHARED_MEMORY
    heavy = [
        one for one in reports if one["kernel"].endswith(("_attention", "_product", "_chunks", "_chunk"))
    ]
    assert all(report["tensor_cores"] for report in heavy if report["type"] != "*fp32")


@pytest.mark.parametrize(("count", "chosen", "rows"), [(2, 1, 150), (33, 3, 2), (3, 2, 13)])
def test_a_mixture_takes_any_routing(kernels, monkeypatch, count, chosen, rows):
    monkeypatch.setattr(
        "saltgate.engine.kernels.triton.mixture._SPAN", 64
    )  # so that the pairs take several rounds
    experts = [
        [kernels.dense_product(random(*shape).half() / 4) for _ in range(count)]
        for shape in ((32, 16), (16, 16))
    ]
    x, logits = random(rows, 16).half(), random(rows, count)
    for favour in (0, 100):  # then the last expert has every token
        logits[:, -1] += favour
        routing = REFERENCE.route(logits, RoutingRule(chosen))
        actual, expected = (one.mixture(*experts)(x, routing).float() for one in (kernels, REFERENCE))
        assert (actual - expected).norm() < expected.norm() / 500


def test_a_gpu_without_fp8_multiplies_such_weights_as_they_are(kernels):
    kernels.has_fp8, weight, x = False, to_fp8(random(40, 200) / 16), random(3, 200)
    product = kernels.fp8_product(weight)
    assert FP8 not in [tensor.dtype for tensor in product.tensors]
    assert_close(product(x), REFERENCE.fp8_product(weight)(x))


def test_a_mixture_of_two_formats_splits_its_columns_and_keeps_one_copy(kernels):
    gate_ups = [kernels.int4_product(to_int4(random(64, 320) / 16)) for _ in range(3)]
    downs = [kernels.int8_product(to_int8(random(320, 32))) for _ in range(3)]
    x, routing = random(1, 320), kernels.route(random(1, 3), RoutingRule(2))
    expected, mixture = (
        Kernels.mixture(kernels, gate_ups, downs)(x, routing),
        kernels.mixture(gate_ups, downs),
    )
    originals = [weakref.ref(tensor) for product in gate_ups + downs for tensor in product.tensors]
    del gate_ups, downs
    assert all(original() is None for original in originals)
    assert_close(mixture(x, routing), expected)


def test_a_step_that_mixes_experts_one_by_one_is_not_recorded(kernels, monkeypatch):
    for name in ("graph_pool_handle", "Stream"):
        monkeypatch.setattr(torch.cuda, name, lambda: None)
    monkeypatch.setattr(kernels, "_is_on_gpu", True)
    gate_ups = [kernels.dense_product(random(32, 16)), lambda rows: rows.repeat(1, 2)]
    downs = [kernels.dense_product(random(16, 16))] * 2
    x, routing = random(2, 16), REFERENCE.route(random(2, 2), RoutingRule(2))
    mixture = kernels.mixture(gate_ups, downs)
    result, replay = kernels.recorder()(lambda: mixture(x, routing))
    assert replay is None
    assert_close(result, REFERENCE.mixture(gate_ups, downs)(x, routing))


def test_a_long_convolution_may_overwrite_its_source_at_once(kernels):
    x, taps, history = random(72, 50)[:, 5:25], random(4, 20), random(4, 3, 20)
    batch = state_batch_of([(0, [0, 1, *[-1] * 30, 2, *[-1] * 36, 3]), (-1, [-1, -1])], TRITON_DEVICE)
    expected = REFERENCE.convolve(x, taps, expected_history := history.clone(), batch)
    assert_close(kernels.convolve(x, taps, history, batch), expected)
    assert_close(history, expected_history)


@pytest.mark.parametrize("pairs", [32, 96])
def test_a_wide_head_in_a_narrow_cache_is_partly_turned(kernels, pairs):
    batch, angles = batch_of([(0, 0, 3)], 16, TRITON_DEVICE), random(3, pairs)
    qkv, rotations = random(3, 1100)[:, :1024], torch.cat([angles.cos(), angles.sin()], 1)
    cache = kernels.allocate_kv(KVShape(BLOCKS, 1, 16, 256), KVTypes(torch.int8, torch.int8), TRITON_DEVICE)
    expected = REFERENCE.rope_and_store(qkv, rotations, cache, batch)
    attended = REFERENCE.attention(expected, cache, batch, 0.06, 2)
    assert_close(kernels.attention(expected, cache, batch, 0.06, 2), attended)
    cache.keys.data.zero_()
    assert_close(kernels.rope_and_store(qkv, rotations, cache, batch), expected)
    # A key on the border between two levels may be rounded to either.
    assert (kernels.attention(expected, cache, batch, 0.06, 2) - attended).norm() < attended.norm() / 500


def test_a_whole_model_that_works_ahead_on_triton_gives_the_references_tokens(tiny_model, monkeypatch):
    from saltgate.engine.kernels.triton import TritonKernels

    settings = {"quantization": "none", "dtype": "float32", "max_num_batched_tokens": 16}
    prompts = ["a longer prompt, cut in chunks", "b"]
    samplings = [
        SamplingParams(max_tokens=4, seed=1, top_p=0.9, min_tokens=2, logit_bias={END: 7}),
        SamplingParams(max_tokens=3, temperature=0, repetition_penalty=2, frequency_penalty=1),
    ]
    reference = LLM(tiny_model, device="cpu", kernels="reference", **settings)
    monkeypatch.setattr(placement, "select_kernels", lambda *_: TritonKernels(TRITON_DEVICE))
    llm = LLM(tiny_model, **settings)
    llm._core._runner.works_ahead = True
    for sampling in samplings:
        assert llm.generate(prompts, sampling) == reference.generate(prompts, sampling)


@pytest.mark.skipif(not HAS_GPU, reason="it needs a GPU")
@pytest.mark.parametrize("quantization", ["none", "int8", "fp8", "int4"])
def test_no_step_on_a_gpu_waits_for_it(tiny_model, quantization):
    llm = LLM(tiny_model, quantization=quantization, kv_cache_dtype="int8", kv_cache_tokens=4096)
    options = {
        "logprobs": 2,
        "repetition_penalty": 1.1,
        "presence_penalty": 1,
        "logit_bias": {5: 1},
        "top_k": 9,
    }
    sampling = SamplingParams(max_tokens=8, min_tokens=8, **options)
    torch.cuda.set_sync_debug_mode("error")
    try:
        completions = llm.generate(["one", "and another"], sampling)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [len(one.choices[0].token_ids) for one in completions] == [8, 8]
