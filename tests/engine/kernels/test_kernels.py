"""Every implementation of each fused operation, against the torch reference."""

import pytest
import torch

from saltgate.engine import LLM, SamplingParams
from saltgate.engine.formats.int8 import to_int8
from saltgate.engine.kernels import selection
from tests.support.kernels import INSTRUCTION_SETS, REFERENCE, cpu_kernels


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
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_erf", "sigmoid"])
def test_gates(subject, rows, width, activation):
    gate_up = subject.random(rows, 2 * width) * 4
    gate_up[0, :2] = torch.tensor([-300, 300])
    expected = REFERENCE.gate_halves(gate_up, activation)
    subject.assert_close(subject.kernels.gate_halves(gate_up, activation), expected)
    gates, x = (half.contiguous() for half in gate_up.chunk(2, dim=1))
    subject.assert_close(subject.kernels.gate(gates, x, activation), expected)


@pytest.mark.parametrize(("rows", "width"), [(1, 64), (11, 1093)])
def test_add_bias(subject, rows, width):
    x, bias = subject.random(rows, width), subject.random(width)
    expected = REFERENCE.add_bias(x.clone(), bias)
    assert subject.kernels.add_bias(x, bias) is x
    subject.assert_close(x, expected)


def test_add_and_scale(subject):
    residual, update = subject.random(2, 3, 1093)
    expected = REFERENCE.add_and_scale(residual.clone(), update, 0.3)
    assert subject.kernels.add_and_scale(residual, update, 0.3) is residual
    subject.assert_close(residual, expected)


def test_scale_rows(subject):
    x, factors = subject.random(3, 5, 220), subject.random(9).float()
    indices = torch.tensor([8, 0, 8], dtype=torch.int32, device=subject.device)
    expected = REFERENCE.scale_rows(x.clone(), factors, indices)
    assert subject.kernels.scale_rows(x, factors, indices) is x
    subject.assert_close(x, expected)


def test_columns(subject):
    x = subject.random(11, 40)
    assert subject.kernels.columns(x, range(3, 40), range(7, 9)).equal(x[:, [*range(3, 40), 7, 8]])


@pytest.mark.parametrize(("rows", "heads", "size", "rest"), [(1, 2, 64, 0), (9, 3, 22, 44)])
def test_norm_heads(subject, rows, heads, size, rest):
    x, weights = subject.random(rows, heads * size + rest), subject.random(heads, size)
    expected = REFERENCE.norm_heads(x.clone(), weights, 1e-2)
    assert subject.kernels.norm_heads(x, weights, 1e-2) is x
    subject.assert_close(x, expected)


@pytest.mark.parametrize("size", [5, 300, 20_001])
def test_draw(subject, size):
    if subject.dtype != torch.float32:
        pytest.skip("logits are always float32")
    settings = [
        (0, 0, 1, 0),
        (1, 0, 1, 0),
        (0.7, 3, 1, 0),
        (2, 0, 0.9, 0),
        (1.5, 0, 1, 0.1),
        (2, 200, 0.8, 0.01),
    ]
    settings += [(1, 0, 0, 0), (1, 0, 1, 1), (1e-5, 2**31, 0.5, 0)]
    draws = torch.tensor(
        [(*one, noise) for one in settings for noise in (0.0, 0.37, 0.93)], dtype=torch.float64
    )
    logits = (torch.randn(len(draws), size + 3) * 3).bfloat16().float()  # so that many are equal
    logits[:, ::3] = -torch.inf
    tokens = subject.kernels.draw(logits.to(subject.device)[:, :size], draws.to(subject.device))
    assert tokens.tolist() == REFERENCE.draw(logits[:, :size], draws).tolist()
    logits, draws = logits[3::3], draws[3::3].contiguous()
    chances = subject.kernels.probabilities(logits.to(subject.device)[:, :size], draws.to(subject.device))
    torch.testing.assert_close(chances.cpu(), REFERENCE.probabilities(logits[:, :size], draws))


def test_penalize(subject):
    if subject.dtype != torch.float32:
        pytest.skip("logits are always float32")
    counts = torch.stack(
        [torch.stack([torch.randperm(5000), torch.randint(3, (5000,))]) for _ in range(2)]
    ).int()
    drafts = counts[1, 0, [0, 0, 6]].tolist()
    settings = torch.tensor(
        [
            (3, 0, 4500, 1.2, 0.5, -0.1, -1, -1, -1),
            (0, 1, 7, 1, 0, 0.3, *drafts),
            (2, 1, 9, 0.5, 0, 0, *drafts),
        ],
        dtype=torch.float64,
    )
    expected = torch.randn(4, 5003)
    actual = expected.to(subject.device, copy=True)
    REFERENCE.penalize(expected[:, :5000], counts, settings)
    written = torch.zeros_like(counts, device=subject.device)
    changes = torch.stack([torch.arange(counts.numel()), counts.flatten()]).flip(1).int()
    subject.kernels.write_cells(written, changes.to(subject.device))
    subject.kernels.penalize(actual[:, :5000], written, settings.to(subject.device))
    torch.testing.assert_close(actual.cpu(), expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("logit", [torch.nan, -torch.inf, torch.inf])
def test_a_broken_model_still_draws_a_token_that_exists(subject, logit):
    draws = torch.tensor([(0, 0, 1, 0, 0), (1, 5, 0.5, 0.1, 0.5)], dtype=torch.float64, device=subject.device)
    tokens = subject.kernels.draw(torch.full((2, 100), logit, device=subject.device), draws)
    assert set(tokens.tolist()) <= set(range(100))


def test_a_tensor_that_native_code_would_misread_is_refused(native):
    with pytest.raises(TypeError, match="contiguous"):
        native.gate_halves(torch.zeros(4, 8).T, "silu")


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
@pytest.mark.parametrize(
    "weights",
    [
        {"quantization": "int8"},
        {"quantization": "none", "dtype": "bfloat16"},
        {"quantization": "int4", "kv_cache_dtype": "int4"},
        {"quantization": "fp8", "kv_cache_dtype": "fp8"},
    ],
)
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
    product, x = native.int8_product(to_int8(torch.randn(128, 64))), torch.randn(3, 64)
    weight = torch.ones(64)

    def gated(rows):
        return native.gate_halves(product(rows), "silu")

    def step():
        first = gated(x)  # it is still needed after two more of its shape are made
        return native.add_rms_norm(first, gated(gated(first)), weight, 1e-6)

    result, replay = native.recorder()(step)
    x.normal_()
    replay()
    assert torch.equal(result, step())
    assert len(replay.buffers) == 4  # for seven results
    assert native.recorder()(lambda: product(x).add_(1))[1] is None


def test_biases_head_norms_and_gates_are_replayed(native):
    x, bias, weights = torch.randn(3, 128), torch.randn(64), torch.randn(2, 16)

    def step():
        values = native.norm_heads(native.add_bias(native.gate_halves(x, "gelu"), bias), weights, 1e-6)
        return native.gate(native.gate_halves(x, "silu"), values, "sigmoid")

    result, replay = native.recorder()(step)
    x.normal_()
    replay()
    assert torch.equal(result, step())
