import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from engine import LLM, SamplingParams, placement
from harness.checkpoints import END
from tests.support.kernels import HAS_GPU, TRITON_DEVICE

PRODUCTS = {"quantize_rows", "byte_product", "int4_product", "int4_to_dense"}
OF_A_LAYER = {"add_rms_norm", "silu_gate", "rope_and_store", "paged_attention", "merge_splits"}
SMALLEST_SHARED_MEMORY = 99 * 1024  # of the GPUs that run sm_80 code


@pytest.fixture(autouse=True)
def needs_triton(missing):
    if find_spec("triton") is None:
        missing("Triton", "it exists only for Linux: pip install triton")


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_kernel_compiles(architecture, tmp_path, pytestconfig):
    result = subprocess.run(
        [sys.executable, "-m", "tests.engine.kernels.compile_triton", str(architecture)],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    reports = [json.loads(line) for line in result.stdout.splitlines()]
    compiled = {report["kernel"] for report in reports if report["cubin_bytes"]}
    assert compiled == {"draw", *PRODUCTS, *OF_A_LAYER}
    assert max(report["shared_bytes"] for report in reports) <= SMALLEST_SHARED_MEMORY
    heavy = [one for one in reports if one["kernel"] in ("paged_attention", "byte_product", "int4_product")]
    assert all(report["tensor_cores"] for report in heavy if report["type"] != "*fp32")


def test_a_whole_model_that_works_ahead_on_triton_gives_the_references_tokens(tiny_model, monkeypatch):
    from engine.kernels.triton import TritonKernels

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
