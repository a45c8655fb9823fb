"""Every implementation of the operations of encoders and vision towers, against the torch reference."""

from typing import get_args

import pytest
import torch

from saltgate.engine.formats.int4 import to_int4
from saltgate.engine.formats.int8 import to_int8
from saltgate.engine.kernels.layout import Activation, LayerNorm, PackedBatch
from saltgate.engine.kernels.reference.kernels import Kernels
from tests.support.kernels import IMPLEMENTATIONS, REFERENCE

CPU = torch.device("cpu")

# The C++ kernels' other types are those of a cache, and there is none here.
_WITHOUT_A_CACHE = [one for one in IMPLEMENTATIONS if "triton" in one.id or "float32" in one.id]
every_implementation = pytest.mark.parametrize("subject", _WITHOUT_A_CACHE, indirect=True)


@pytest.mark.parametrize(("rows", "width", "with_update"), [(1, 64, False), (19, 203, True)])
@every_implementation
def test_add_layer_norm(subject, rows, width, with_update):
    residual = subject.random(rows, width) + 5
    update = subject.random(rows, width) if with_update else None
    norm = LayerNorm(subject.random(width), subject.random(width), 1e-2)
    expected = REFERENCE.add_layer_norm(expected_residual := residual.clone(), update, norm)
    subject.assert_close(subject.kernels.add_layer_norm(residual, update, norm), expected)
    subject.assert_close(residual, expected_residual)


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
@pytest.mark.parametrize("activation", get_args(Activation))
@every_implementation
def test_activate(subject, activation):
    x = subject.random(3, 1093) * 4
    x[0, :4] = torch.tensor([-300, 300, 0, torch.nan])
    expected = REFERENCE.activate(x, activation)
    subject.assert_close(subject.kernels.activate(x, activation), expected, subject.dtype)


@pytest.mark.parametrize(("heads", "size", "turned"), [(4, 80, 80), (3, 22, 6)])
@every_implementation
def test_rope_heads(subject, heads, size, turned):
    x, angles = subject.random(9, (heads + 2) * size), subject.random(9, turned // 2).float()
    rotations = torch.cat([angles.cos(), angles.sin()], dim=1)
    expected = REFERENCE.rope_heads(x.clone(), rotations, heads, size)
    assert subject.kernels.rope_heads(x, rotations, heads, size) is x
    subject.assert_close(x, expected)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "lengths"),
    [
        (2, 2, 32, [3, 70, 1, 16, 49]),
        (1, 1, 72, [401]),
        (4, 2, 80, [64, 5]),
        (3, 1, 128, [33]),
        (1, 1, 5, [9, 130]),
    ],
)
@every_implementation
def test_packed_attention(subject, heads, kv_heads, size, lengths, causal):
    qkv = subject.random(sum(lengths), (heads + 2 * kv_heads) * size)
    arguments = qkv, PackedBatch.of(lengths, subject.device), heads, kv_heads, 0.3
    actual, expected = (
        one.packed_attention(*arguments, causal=causal) for one in (subject.kernels, REFERENCE)
    )
    subject.assert_close(actual, expected)


@pytest.mark.parametrize("causal", [False, True])
def test_a_packed_sequence_gets_the_same_bits_beside_any_others(native, causal):
    own, broken = torch.randn(37, 3 * 22), torch.full((100, 3 * 22), torch.nan)

    def attend(*sequences):
        batch = PackedBatch.of([len(one) for one in sequences], CPU)
        return native.packed_attention(torch.cat(sequences), batch, 1, 1, 30.0, causal=causal)

    alone, between = attend(own), attend(broken, own, broken)
    assert torch.equal(between[100:137], alone)
    assert between[:100].isnan().all()


@pytest.mark.parametrize("outputs", [32, 77])
@every_implementation
def test_a_product_with_a_bias(subject, outputs):
    product = subject.kernels.int8_product(to_int8(subject.random(outputs, 100) / 10))
    x, bias = subject.random(11, 100), subject.random(outputs)
    once = subject.kernels.with_bias(product, bias)
    subject.assert_close(once(x), product(x) + bias)
    subject.assert_close(subject.kernels.with_bias(once, bias)(x), product(x) + 2 * bias)


@pytest.mark.parametrize(("kind", "quantize"), [("int8", to_int8), ("int4", to_int4)])
def test_a_fused_mlp_changes_nothing_for_any_count_of_rows(native, kind, quantize):
    up, down = (
        getattr(native, f"{kind}_product")(quantize(torch.randn(shape))) for shape in ((200, 70), (70, 200))
    )
    if kind == "int8":
        up, down = native.with_bias(up, torch.randn(200)), native.with_bias(down, torch.randn(70))
    x = torch.randn(301, 70)
    expected = Kernels.mlp(native, up, "gelu_erf", down)(x)
    for rows in (1, 71, 73, 301):
        assert torch.equal(native.mlp(up, "gelu_erf", down)(x[:rows]), expected[:rows])
