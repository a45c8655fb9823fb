"""Block FP8 and MXFP4 are served as they were published. `transformers` says what their bytes stand for."""

import json

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import save_file
from torch.nn import functional
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.config import EngineConfig
from saltgate.engine.devices.placement import Placement
from saltgate.engine.errors import ModelError
from saltgate.engine.formats.fp8 import FP8
from saltgate.engine.kernels.reference.kernels import Kernels
from saltgate.engine.weights.outputs import RowSubset
from saltgate.engine.weights.published import read_matrix
from saltgate.engine.weights.schemes import own_format, read_scheme
from saltgate.engine.weights.shards import MatrixShard
from saltgate.engine.weights.tensors import Tensors
from saltgate.engine.weights.weights import Weights

BLOCKS = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
HEIGHTS, COLUMNS = {"q": 200, "k": 56}, 352


def compressed(form, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"type": "float", **weights}}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}


def nvidias(algorithm):
    settings = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    return {"producer": {"name": "modelopt", "version": "0.31.0"}, "quantization": settings}


def in_blocks(name, stored=lambda scales: scales):
    def layer(rows):
        weight, grid = (torch.randn(rows, COLUMNS) * 50).to(FP8), (-(-rows // 128), -(-COLUMNS // 128))
        scales = stored(torch.rand(grid) / 50)
        whole = functional.pad(weight.float(), (0, -COLUMNS % 128, 0, -rows % 128))
        dense = Fp8Dequantize(None)._dequantize_one(whole, scales.view(grid), torch.float32)
        return {"weight": weight, name: scales}, dense[:rows, :COLUMNS]

    return layer


def with_one_scale(name, unread, dtype):
    def layer(rows):
        weight, scale = (torch.randn(rows, COLUMNS) * 50).to(FP8), torch.rand(()).to(dtype)
        dense = Fp8Dequantize(None)._dequantize_one(weight, scale, torch.float32)
        return {"weight": weight, name: scale, unread: torch.rand(())}, dense

    return layer


def in_mxfp4(values_name, scales_name, shape):
    def layer(rows):
        blocks = torch.randint(256, (1, rows, COLUMNS // 32, 16), dtype=torch.uint8)
        scales = torch.randint(115, 130, blocks.shape[:3], dtype=torch.uint8)
        dense = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)[0].T
        return {values_name: blocks.view(rows, *shape), scales_name: scales[0]}, dense

    return layer


def as_e8m0(scales):
    return scales.to(torch.float8_e8m0fnu)


POWERS = BLOCKS | {"scale_fmt": "ue8m0"}
CHECKPOINTS = {  # the declaration, a maker of layers, and the bytes of a weight
    "DeepSeek": (BLOCKS, in_blocks("weight_scale_inv"), 1 + 4 / 128),
    "Qwen": (BLOCKS, in_blocks("weight_scale_inv", torch.Tensor.bfloat16), 1 + 4 / 128),
    "ue8m0": (POWERS, in_blocks("weight_scale_inv", as_e8m0), 1 + 4 / 128),
    "ue8m0 as bytes": (
        POWERS,
        in_blocks("weight_scale_inv", lambda one: as_e8m0(one).view(torch.uint8)),
        1 + 4 / 128,
    ),
    "compressed blocks": (
        compressed("float-quantized", strategy="block", block_structure=[128, 128]),
        in_blocks("weight_scale"),
        1 + 4 / 128,
    ),
    "NVIDIA's blocks": (
        nvidias("FP8_PB_WO"),
        in_blocks("weight_scale", lambda one: one[:, None, :, None]),
        1 + 4 / 128,
    ),
    "NVIDIA": (nvidias("FP8"), with_one_scale("weight_scale", "input_scale", torch.float32), 1),
    "Ministral": (
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
        with_one_scale("weight_scale_inv", "activation_scale", torch.bfloat16),
        1,
    ),
    "gpt-oss": (MXFP4, in_mxfp4("blocks", "scales", (-1, 16)), 17 / 32),
    "compressed MXFP4": (
        compressed("mxfp4-pack-quantized", num_bits=4, group_size=32),
        in_mxfp4("weight_packed", "weight_scale", (-1,)),
        17 / 32,
    ),
}


def declare(folder, declaration):
    if "producer" in declaration:
        (folder / "hf_quant_config.json").write_text(json.dumps(declaration))
    else:
        (folder / "config.json").write_text(json.dumps({"quantization_config": declaration}))
    return read_scheme(Checkpoint(folder))


def publish(folder, name):
    """The checkpoint's `Weights` with default settings, and what its two layers stand for, joined."""
    torch.manual_seed(0)
    declaration, make_layer, _ = CHECKPOINTS[name]
    layers = {layer: make_layer(rows) for layer, rows in HEIGHTS.items()}
    tensors = {f"{layer}.{part}": one for layer, (parts, _) in layers.items() for part, one in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    scheme = declare(folder, declaration)
    placement = Placement.choose(
        EngineConfig(model="", device="cpu", threads=1), "bfloat16", own_format(scheme)
    )
    weights = Weights(Tensors(Checkpoint(folder)), scheme, None, placement)
    return weights, torch.cat([dense for _, dense in layers.values()])


def assert_holds(product, expected):
    """An input of 127 rounds to itself in int8 and in bfloat16, so only the last multiplication rounds."""
    actual = product(127 * torch.eye(expected.shape[1])).T
    torch.testing.assert_close(actual, 127 * expected, atol=0, rtol=2**-22)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_joined_matrices_hold_the_published_values_in_about_as_many_bytes(tmp_path, name):
    weights, expected = publish(tmp_path, name)
    assert_holds(product := weights.linear(HEIGHTS, COLUMNS), expected)
    taken = sum(tensor.nbytes for tensor in product.tensors)
    assert taken == pytest.approx(expected.numel() * CHECKPOINTS[name][2], rel=0.02)


@pytest.mark.parametrize("name", ["DeepSeek", "gpt-oss"])
def test_so_do_parts_that_cut_through_a_block(tmp_path, name):
    weights, expected = publish(tmp_path, name)
    rows = torch.cat([torch.arange(100, 200), torch.arange(228, 256)])
    assert_holds(weights.linear(HEIGHTS, COLUMNS, MatrixShard(rows=rows)), expected[rows])
    for columns in (range(160), range(160, 352), range(192, 299), range(256, 352)):
        assert_holds(weights.linear(HEIGHTS, COLUMNS, MatrixShard(columns=columns)), expected[:, columns])
    even_then_odd = torch.arange(200).view(-1, 2).T.flatten()
    subset = {"q": RowSubset("apart", even_then_odd, 200)}
    assert_holds(weights.linear(subset, COLUMNS), expected[even_then_odd])
    assert_holds(
        weights.linear(subset, COLUMNS, MatrixShard(rows=rows[:50])), expected[even_then_odd][100:150]
    )


@pytest.mark.parametrize("name", ["DeepSeek", "gpt-oss"])
def test_columns_that_begin_at_no_multiple_of_32_get_the_usual_format(tmp_path, name):
    weights, expected = publish(tmp_path, name)
    product = weights.linear(HEIGHTS, COLUMNS, MatrixShard(columns=range(80, 160)))
    assert product.form.element == "int8"
    assert (product(torch.eye(80)).T - expected[:, 80:160]).norm() < 0.02 * expected[:, 80:160].norm()


@pytest.mark.parametrize(
    ("declaration", "cause"),
    [
        (nvidias("NVFP4"), r"hf_quant_config\.json is not supported: its `quant_algo` is NVFP4"),
        (nvidias("W4A16_AWQ"), "W4A16_AWQ"),
        (nvidias("MIXED_PRECISION"), "MIXED_PRECISION"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        ({"quant_algo": "NVFP4", "ignore": ["lm_head"]}, "NVFP4"),
        (compressed("mixed-precision", num_bits=4, group_size=16), "NVFP4"),
    ],
)
def test_other_methods_of_nvidias_are_refused_by_name(tmp_path, declaration, cause):
    with pytest.raises(ModelError, match=cause):
        declare(tmp_path, declaration)


def test_kernels_without_fp8_keep_published_fp8_but_do_not_quantize_to_it():
    kernels, config = Kernels(), EngineConfig(model="", device="cpu")
    kernels.has_fp8 = False
    assert Placement.choose(config, "bfloat16", "fp8", kernels).weight_format == "fp8"
    with pytest.raises(ModelError, match=r"compute capability 8\.9"):
        Placement.choose(replace(config, quantization="fp8"), "bfloat16", None, kernels)


def test_a_checkpoint_of_which_only_the_cache_is_quantized_has_plain_weights(tmp_path):
    assert declare(tmp_path, nvidias(None)) is None


def test_a_declaration_is_found_in_the_text_models_config(tmp_path):
    expected = declare(tmp_path, BLOCKS)
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"quantization_config": BLOCKS}}))
    assert read_scheme(Checkpoint(tmp_path)) == expected


def test_nvfp4_scales_are_not_taken_for_exponents(tmp_path):
    tensors = {"q.blocks": torch.zeros(4, 1, 16, dtype=torch.uint8), "q.scales": torch.ones(4, 1).to(FP8)}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match="float8_e4m3fn scales, but MXFP4 has bytes"):
        read_matrix(Tensors(Checkpoint(tmp_path)), declare(tmp_path, MXFP4), "q", 4, 32)
