"""Every implementation of each matrix product, against the torch reference."""

import pytest
import torch

from harness.matrices import to_block_fp8, to_mxfp4
from saltgate.engine.formats.fp8 import FP8, Fp8Blocks, Fp8Rows, to_fp8
from saltgate.engine.formats.int4 import Int4Groups, packed, to_int4
from saltgate.engine.formats.int8 import to_int8
from saltgate.engine.formats.mxfp4 import Mxfp4Groups
from tests.support.kernels import REFERENCE, TOLERANCES, WITH_BFLOAT16_DOT, triton_types_in_turn

ROWS = (1, 2, 5, 7, 20, 131, 260)
SIZES = [(32, 64), (77, 200), (96, 1344)]


def assert_products_agree(subject, kind, weight, rows, floor=0, counts=ROWS):
    actual, expected = (getattr(one, f"{kind}_product")(weight) for one in (subject.kernels, REFERENCE))
    for count in counts:
        x = rows[:count].to(subject.device, subject.activations)
        error = (actual(x).float() - expected(x).float()).norm() / expected(x).float().norm()
        assert error < max(TOLERANCES[subject.activations] / 4, floor), count


@triton_types_in_turn
@pytest.mark.parametrize(("outputs", "inputs"), SIZES)
def test_int8(subject, outputs, inputs):
    # Triton multiplies by a scale's reciprocal, and so now and then rounds an activation the other way.
    weight = to_int8(subject.random(outputs, inputs))
    assert_products_agree(subject, "int8", weight, torch.randn(max(ROWS), inputs), floor=1e-3)


@triton_types_in_turn
@pytest.mark.parametrize(("outputs", "inputs"), SIZES)
def test_fp8(subject, outputs, inputs):
    rows = to_fp8(torch.randn(max(ROWS), inputs)).values.float() / 256  # which round to themselves
    weight = to_fp8(subject.random(outputs, inputs))
    # Tensor cores add up fp8 products with fewer bits than float32 has.
    assert_products_agree(subject, "fp8", weight, rows, floor=2e-3 * (subject.device.type == "cuda"))


@pytest.mark.parametrize(("outputs", "inputs", "group"), [(77, 201, 32), (40, 330, 128)])
def test_block_fp8(subject, outputs, inputs, group):
    weight = to_block_fp8(subject.random(outputs, inputs), group)
    rows = torch.randn(131, inputs).bfloat16()  # which some instruction sets round to
    assert_products_agree(subject, "block_fp8", weight, rows, counts=(1, 7, 131))


def test_mxfp4(subject):
    weight = to_mxfp4(
        subject.random(77, 200) * subject.random(77, 7).exp().repeat_interleave(32, 1)[:, :200] / 8
    )
    rows = torch.randint(-127, 128, (max(ROWS), 200)) / 128
    rows[:, ::32] = 127 / 128  # so that every group rounds to itself
    assert_products_agree(subject, "mxfp4", weight, rows, counts=(1, 23, max(ROWS)))


def test_every_published_number_is_read_exactly(subject):
    codes = torch.arange(256, dtype=torch.uint8, device=subject.device).view(8, 32)
    exponents = codes[:, :2] % 5 + 120
    values = codes.where(codes & 127 != 127, 0).view(FP8)  # without the NaNs
    for kind, weight, columns in [
        ("block_fp8", Fp8Blocks(values, torch.ones(8, 1, device=subject.device), 32), 32),
        ("mxfp4", Mxfp4Groups(codes, exponents), 64),
    ]:
        x = 127 * torch.eye(columns, device=subject.device)  # which rounds to itself in int8
        actual = getattr(subject.kernels, f"{kind}_product")(weight)(x.to(subject.activations))
        assert torch.equal(actual, (127 * weight.dense(columns).T).to(subject.activations))


def test_every_fp8_number_is_read_exactly(native):
    codes = torch.tensor([code for code in range(256) if code & 127 != 127], dtype=torch.uint8)
    weight = Fp8Rows(codes.view(torch.float8_e4m3fn)[None], torch.ones(1))
    assert torch.equal(native.fp8_product(weight)(torch.eye(len(codes))), weight.values.float().T)


@triton_types_in_turn
@pytest.mark.parametrize("group", [32, 64])
@pytest.mark.parametrize(("outputs", "inputs"), SIZES)
def test_int4(subject, outputs, inputs, group):
    groups = -(-inputs // group)
    levels, zeros = torch.randint(16, (outputs, groups * group)), torch.randint(16, (outputs, groups))
    parts = packed(levels), torch.randn(outputs, groups).half() / 8, zeros.to(torch.uint8)
    rows = torch.randint(-127, 128, (max(ROWS), inputs)).float()
    rows[:, ::32] = 127  # so that every group rounds to itself
    rows *= 2.0 ** torch.randint(-9, -5, (len(rows), groups)).repeat_interleave(group, 1)[:, :inputs]
    assert_products_agree(subject, "int4", Int4Groups(*(part.to(subject.device) for part in parts)), rows)


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 7, 8, 9, 131])
@pytest.mark.parametrize(("outputs", "inputs"), [(32, 64), (77, 200), (960, 2560)])
def test_the_native_int8_product_is_exact(native, rows, outputs, inputs):
    weight = to_int8(torch.randn(outputs, inputs))
    # Eighths rotate without rounding, so both sides pick the same integers and must agree to the last bits.
    x = torch.randint(-100, 100, (rows, inputs)) / 8
    torch.testing.assert_close(
        native.int8_product(weight)(x), REFERENCE.int8_product(weight)(x), atol=0, rtol=1e-6
    )


@pytest.mark.parametrize("inputs", [64, 200])
@pytest.mark.parametrize(
    ("kind", "quantize"),
    [("int8", to_int8), ("int4", to_int4), ("fp8", to_fp8), ("dense", torch.Tensor.bfloat16)],
)
def test_a_fused_norm_or_gate_changes_nothing(native, kind, quantize, inputs):
    product, weight = (
        getattr(native, f"{kind}_product")(quantize(torch.randn(77, inputs))),
        torch.randn(inputs),
    )
    gate_up, residual = torch.randn(19, 2 * inputs), torch.randn(19, inputs)
    for activation in ("silu", "gelu", "sigmoid"):
        expected = product(native.gate_halves(gate_up, activation))
        assert torch.equal(native.after_gate(product, activation)(gate_up), expected)
    for update in (None, torch.randn_like(residual)):
        expected = product(native.add_rms_norm(apart := residual.clone(), update, weight, 1e-5))
        assert torch.equal(native.after_norm(product, weight, 1e-5)(residual, update), expected)
        assert torch.equal(residual, apart)


@pytest.mark.parametrize(("outputs", "inputs"), [(32, 64), (77, 201), (96, 2560)])
def test_bfloat16_product(native, outputs, inputs):
    weight, x = torch.randn(outputs, inputs).bfloat16(), torch.randn(131, inputs)
    product, rounded = (
        native.dense_product(weight),
        x.bfloat16().float() if native.instruction_set in WITH_BFLOAT16_DOT else x,
    )
    torch.testing.assert_close(whole := product(x), rounded @ weight.float().T, atol=1e-3, rtol=1e-5)
    assert all(torch.equal(product(x[:rows]), whole[:rows]) for rows in range(14))


def test_int8_product_at_the_ends_of_the_range(native):
    spikes = torch.zeros(3, 4096)
    spikes[0, ::64], spikes[1, ::64] = 1, -1  # these rotate to all 127 and all -127, and the third row is 0
    torch.testing.assert_close(native.int8_product(to_int8(spikes))(spikes), spikes @ spikes.T)


def test_the_rotation_tames_outliers():
    torch.manual_seed(0)
    weight, x = torch.randn(256, 512), torch.randn(8, 512)
    x[:, 5] *= 60
    exact = x @ weight.T
    scales = x.abs().amax(1, keepdim=True) / 127
    unrotated = (x / scales).round() * scales @ weight.T
    assert (REFERENCE.int8_product(to_int8(weight))(x) - exact).norm() < (unrotated - exact).norm() / 2
