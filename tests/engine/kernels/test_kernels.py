"""Every implementation of each fused operation, against the torch reference."""

from importlib.util import find_spec

import pytest
import torch

from engine import LLM, SamplingParams
from engine.kernels import selection
from engine.kernels.int8 import quantize
from engine.kernels.reference import Kernels
from engine.models.config import RopeConfig
from engine.models.rope import rotation_table
from tests.engine.kernels.cases import BLOCKS, batch_of

INSTRUCTION_SETS = ["portable", "avx2", "avx512_vnni", "arm_dotprod"]
TOLERANCES = {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}
HAS_GPU = torch.cuda.is_available()
REFERENCE = Kernels()

# Triton's interpreter gets bfloat16 products wrong, so without a GPU that type is only compiled.
IMPLEMENTATIONS = [
    pytest.param((name, dtype), id=f"{name}-{dtype}")
    for name in [*INSTRUCTION_SETS, "triton"]
    for dtype in TOLERANCES
    if HAS_GPU or (name, dtype) != ("triton", torch.bfloat16)
]


class Subject:
    def __init__(self, kernels, dtype, device, activations):
        self.kernels, self.dtype, self.device, self.activations = kernels, dtype, device, activations
        torch.manual_seed(0)

    def random(self, *shape):
        return torch.randn(shape).to(self.device, self.activations)

    def assert_close(self, actual, expected, dtype=None):
        tolerance = TOLERANCES[dtype or self.activations]
        torch.testing.assert_close(
            actual, expected, atol=tolerance, rtol=tolerance, equal_nan=dtype is not None
        )

    def new_cache(self, kernels, kv_heads, block_size, head_size):
        cache = kernels.allocate_kv((BLOCKS, kv_heads, block_size, head_size), self.dtype, self.device)
        for part in (cache.keys, cache.values):
            part.fill_(torch.nan)  # so that reading a slot which was never written shows
        return cache


def cpu_kernels(name, missing, threads=3):
    if find_spec("engine.kernels.cpu._native") is None:
        missing("The C++ extension", "apt-get install g++ python3-dev, then make -B setup")
    from engine.kernels.cpu.kernels import CpuKernels, instruction_sets

    if name not in instruction_sets():
        pytest.skip(f"this processor has no {name}")
    return CpuKernels(name, threads)


@pytest.fixture(params=IMPLEMENTATIONS)
def subject(request, missing):
    name, dtype = request.param
    if name != "triton":
        return Subject(cpu_kernels(name, missing), dtype, torch.device("cpu"), torch.float32)
    if find_spec("triton") is None:
        missing("Triton", "it exists only for Linux: pip install triton")
    from engine.kernels.triton import TritonKernels

    return Subject(TritonKernels(), dtype, torch.device("cuda" if HAS_GPU else "cpu"), dtype)


@pytest.fixture(params=INSTRUCTION_SETS)
def native(request, missing):
    torch.manual_seed(0)
    return cpu_kernels(request.param, missing)


@pytest.mark.parametrize(("rows", "width"), [(1, 64), (19, 203)])
@pytest.mark.parametrize("with_update", [True, False])
def test_add_rms_norm(subject, rows, width, with_update):
    residual, weight = subject.random(rows, width), subject.random(width)
    update = subject.random(rows, width) if with_update else None
    expected_residual = residual.clone()
    expected = REFERENCE.add_rms_norm(expected_residual, update, weight, 1e-2)
    subject.assert_close(subject.kernels.add_rms_norm(residual, update, weight, 1e-2), expected)
    subject.assert_close(residual, expected_residual)


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
@pytest.mark.parametrize(("rows", "width"), [(1, 64), (11, 1093)])
def test_silu_gate(subject, rows, width):
    gate_up = subject.random(rows, 2 * width) * 4
    gate_up[0, :2] = torch.tensor([-300, 300])
    subject.assert_close(subject.kernels.silu_gate(gate_up), REFERENCE.silu_gate(gate_up))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "block_size"),
    [(6, 2, 64, 16), (2, 2, 80, 32), (7, 1, 128, 16), (2, 1, 22, 5)],
)
def test_rope_and_attention_over_mixed_batches(subject, heads, kv_heads, head_size, block_size):
    steps = [
        [(0, 0, 70), (1, 0, 1), (2, 0, 15)],  # prefills
        [(1, 1, 2), (0, 70, 133), (3, 0, 17), (2, 15, 16)],  # decodes around a later chunk and a new prompt
        [(2, 16, 17), (0, 133, 134), (3, 17, 18)],  # decodes alone
    ]
    rotations = rotation_table(RopeConfig(), head_size, 256).to(subject.device)
    cache = subject.new_cache(subject.kernels, kv_heads, block_size, head_size)
    expected_cache = subject.new_cache(REFERENCE, kv_heads, block_size, head_size)
    for spans in steps:
        batch = batch_of(spans, block_size, subject.device)
        qkv = subject.random(len(batch.positions), (heads + 2 * kv_heads) * head_size)
        queries = subject.kernels.rope_and_store(qkv, rotations, cache, batch)
        subject.assert_close(queries, REFERENCE.rope_and_store(qkv, rotations, expected_cache, batch))
        subject.assert_close(cache.keys, expected_cache.keys, subject.dtype)
        torch.testing.assert_close(cache.values, expected_cache.values, atol=0, rtol=0, equal_nan=True)
        expected = REFERENCE.attention(queries, cache, batch, 0.2)
        subject.assert_close(subject.kernels.attention(queries, cache, batch, 0.2), expected)


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 7, 8, 9, 131])
@pytest.mark.parametrize(("outputs", "inputs"), [(32, 64), (77, 200), (960, 2560)])
def test_int8_product(native, rows, outputs, inputs):
    weight = quantize(torch.randn(outputs, inputs))
    # Eighths rotate without rounding, so both sides pick the same integers and must agree to the last bits.
    x = torch.randint(-100, 100, (rows, inputs)) / 8
    torch.testing.assert_close(
        native.int8_product(weight)(x), REFERENCE.int8_product(weight)(x), atol=0, rtol=1e-6
    )


@pytest.mark.parametrize(("outputs", "inputs"), [(32, 64), (77, 201), (96, 2560)])
def test_bfloat16_product(native, outputs, inputs):
    weight, x = torch.randn(outputs, inputs).bfloat16(), torch.randn(131, inputs)
    product = native.dense_product(weight)
    torch.testing.assert_close(whole := product(x), x @ weight.float().T, atol=1e-3, rtol=1e-5)
    assert all(torch.equal(product(x[:rows]), whole[:rows]) for rows in range(14))


def test_int8_product_at_the_ends_of_the_range(native):
    spikes = torch.zeros(3, 4096)
    spikes[0, ::64], spikes[1, ::64] = 1, -1  # these rotate to all 127 and all -127, and the third row is 0
    torch.testing.assert_close(native.int8_product(quantize(spikes))(spikes), spikes @ spikes.T)


def test_the_rotation_tames_outliers():
    torch.manual_seed(0)
    weight, x = torch.randn(256, 512), torch.randn(8, 512)
    x[:, 5] *= 60
    exact = x @ weight.T
    scales = x.abs().amax(1, keepdim=True) / 127
    unrotated = (x / scales).round() * scales @ weight.T
    assert (REFERENCE.int8_product(quantize(weight))(x) - exact).norm() < (unrotated - exact).norm() / 2


def test_a_tensor_that_native_code_would_misread_is_refused(native):
    with pytest.raises(TypeError, match="contiguous"):
        native.silu_gate(torch.zeros(4, 8).T)


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
@pytest.mark.parametrize("weights", [{"quantization": "int8"}, {"quantization": "none", "dtype": "bfloat16"}])
def test_native_results_do_not_depend_on_batch_chunks_or_threads(tiny_model, missing, name, weights):
    cpu_kernels(name, missing)
    sampling, prompt = SamplingParams(max_tokens=20, seed=1, ignore_eos=True, logprobs=3), "Salt. " * 30
    [alone] = LLM(tiny_model, device="cpu", kernels=name, threads=1, **weights).generate([prompt], sampling)
    crowded = LLM(tiny_model, device="cpu", kernels=name, threads=4, max_num_batched_tokens=13, **weights)
    assert (
        crowded.generate(["a", prompt, "b" * 50], sampling)[1].choices[0].logprobs
        == alone.choices[0].logprobs
    )


def test_without_the_extension_the_engine_runs_on_torch_and_says_so(tiny_model, monkeypatch):
    monkeypatch.setattr(selection, "find_spec", lambda name: None)
    llm = LLM(tiny_model, device="cpu")
    assert "torch reference operations (slow: the C++ kernels were not built" in llm.description
    assert llm.generate(["a"], SamplingParams(max_tokens=2, logit_bias={98: 100}))[0].text == "bb"


def test_a_recorded_step_follows_its_inputs_unless_torch_had_a_part(native):
    product, x = native.int8_product(quantize(torch.randn(128, 64))), torch.randn(3, 64)
    weight = torch.ones(64)

    def step():
        first = native.silu_gate(product(x))  # it is still needed after two more of its shape are made
        return native.add_rms_norm(
            first, native.silu_gate(product(native.silu_gate(product(first)))), weight, 1e-6
        )

    result, replay = native.record(step)
    x.normal_()
    replay()
    assert torch.equal(result, step())
    assert len(replay.buffers) == 4  # for seven results
    assert native.record(lambda: product(x).add_(1))[1] is None
