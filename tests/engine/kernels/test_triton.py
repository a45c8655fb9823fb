import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from engine import LLM, SamplingParams, placement

KERNELS = {"add_rms_norm", "silu_gate", "rope_and_store", "paged_attention"}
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
    compiled = {(report["kernel"], report["type"]) for report in reports if report["cubin_bytes"]}
    assert compiled == {(kernel, kind) for kernel in KERNELS for kind in ("*bf16", "*fp16", "*fp32")}
    assert max(report["shared_bytes"] for report in reports) <= SMALLEST_SHARED_MEMORY
    attention = [report for report in reports if report["kernel"] == "paged_attention"]
    assert all(report["tensor_cores"] for report in attention if report["type"] != "*fp32")


def test_a_whole_model_on_triton_kernels_gives_the_references_tokens(tiny_model, monkeypatch):
    from engine.kernels.triton import TritonKernels

    settings = {"quantization": "none", "dtype": "float32", "max_num_batched_tokens": 16}
    prompts, sampling = ["a longer prompt, cut in chunks", "b"], SamplingParams(max_tokens=4, temperature=0)
    expected = LLM(tiny_model, kernels="reference", **settings).generate(prompts, sampling)
    monkeypatch.setattr(placement, "select_kernels", lambda *_: TritonKernels())
    assert LLM(tiny_model, **settings).generate(prompts, sampling) == expected
