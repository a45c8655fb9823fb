"""`published.safetensors` holds small random layers that the formats' own libraries packed.

Each has the matrix that its library reads back, as `<sample>.expected`, and a quantization_config in the
file's metadata. A sample's name begins with its writer:

- autogptq: auto-gptq 0.7.1, `QuantLinear.pack` and `forward`.
- gptqmodel: GPTQModel 7.7.0, `pack_original`, `dequantize_weight` and its conversion to the first version.
  The asymmetric ones have zeros of 0, which that conversion wraps. For fp8, `quantize_fp8_weight`.
- autoawq: AutoAWQ 0.2.7.post3, `WQLinear_GEMM.from_linear` and `dequantize_gemm`.
- transformers: transformers 5.27.1, `Fp8Quantize` and `Fp8Dequantize`.
- compressed: the compressors of compressed-tensors 0.21.0, or 0.9.4 for the shuffled ones, which later
  versions no longer write.

The last two wrote their configs too. The others' were written to match.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from harness.checkpoints import edit_json, write_checkpoint
from saltgate.engine import LLM, ModelError
from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.formats.sizes import PublishedFormat
from saltgate.engine.loading import calibration
from saltgate.engine.weights.published import read_matrix
from saltgate.engine.weights.schemes import own_format, read_scheme
from saltgate.engine.weights.tensors import Tensors
from tests.support.engines import all_logits

SAMPLES = Path(__file__).with_name("published.safetensors")
with safe_open(SAMPLES, "pt") as file:
    CONFIGS = {name: json.loads(config) for name, config in sorted(file.metadata().items())}

GPTQ, OTHER_GPTQ, AWQ = "autogptq-4bit-shuffled", "gptqmodel-4bit-shuffled", "autoawq"
GPTQ_V2, FP8, PACKED = "gptqmodel-v2-short-last-group", "compressed-fp8-rows", "compressed-packed-4bit"


def sample(name):
    """Its tensors, and the matrix that they stand for."""
    prefix = f"{name}."
    found = {
        key.removeprefix(prefix): one for key, one in load_file(SAMPLES).items() if key.startswith(prefix)
    }
    expected = found.pop("expected")
    return found, expected


def group(**weights):
    return {"targets": ["Linear"], "weights": weights}


def scheme_of(folder, config):
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return read_scheme(Checkpoint(folder))


def check(folder, name, config=None, **changes):
    """Read a sample, with `config` over its own and its tensors changed, or left out for None."""
    tensors, expected = sample(name)
    kept = {f"layer.{key}": one for key, one in (tensors | changes).items() if one is not None}
    save_file(kept, folder / "model.safetensors")
    scheme = scheme_of(folder, CONFIGS[name] | (config or {}))
    matrix = read_matrix(Tensors(Checkpoint(folder)), scheme, "layer", *expected.shape)
    dense = matrix if isinstance(matrix, torch.Tensor) else matrix.dense(expected.shape[1])
    torch.testing.assert_close(dense, expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_layer_is_what_its_writer_reads_back(tmp_path, name):
    check(tmp_path, name)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        (
            GPTQ,
            {"quant_method": "GPTQ", "checkpoint_format": None, "dynamic": None, "is_marlin_format": None},
        ),
        (GPTQ, {"quant_method": None, "bits": "4"}),
        (
            GPTQ,
            {"bits": 8, "group_size": 128, "dynamic": {"+:layer": {"bits": 4, "group_size": 32}, "-:a": {}}},
        ),
        (GPTQ_V2, {"checkpoint_format": None}),
        (GPTQ_V2, {"format": None}),
        # Symmetric zeros show which version they are in, whatever the label.
        (GPTQ, {"checkpoint_format": "gptq_v2"}),
        ("gptqmodel-v2-symmetric", {"format": "gptq", "checkpoint_format": "gptq"}),
        (AWQ, {"version": "GEMM", "backend": "autoawq", "do_fuse": False}),
        (PACKED, {"sparsity_config": {"format": "dense", "global_sparsity": 0.14}, "transform_config": None}),
        ("transformers-fp8-whole", {"quant_method": "fbgemm_fp8"}),
        (FP8, {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}),
    ],
)
def test_other_spellings_of_a_config_read_the_same(tmp_path, name, config):
    check(tmp_path, name, config)


@pytest.mark.parametrize("name", [PACKED, FP8, "compressed-packed-8bit", "compressed-int4-shuffled"])
def test_a_layers_shapes_tell_which_config_group_it_is_in(tmp_path, name):
    groups = {"a": group(num_bits=4, group_size=32), "b": group(type="float"), "c": group(), "d": {}}
    check(tmp_path, name, {"format": "mixed-precision", "config_groups": groups})


def test_tensors_that_early_writers_left_unused_change_nothing(tmp_path):
    zeros, index = torch.zeros(8, 2, dtype=torch.int8), torch.full((64,), -1, dtype=torch.int32)
    check(tmp_path, PACKED, weight_zero_point=zeros, weight_g_idx=index)


@pytest.mark.parametrize(
    ("name", "file", "content"),
    [
        (GPTQ, "quantize_config.json", {"bits": 4, "group_size": 32, "damp_percent": 0.01, "desc_act": True}),
        (AWQ, "quant_config.json", {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}),
        (PACKED, "config.json", {"compression_config": CONFIGS[PACKED]}),
    ],
)
def test_a_config_is_found_where_early_writers_put_it(tmp_path, name, file, content):
    (tmp_path / file).write_text(json.dumps(content))
    assert read_scheme(Checkpoint(tmp_path)) == scheme_of(tmp_path, CONFIGS[name])


@pytest.mark.parametrize(
    "config",
    [None, {}, CONFIGS[FP8] | {"format": "dense"}, CONFIGS[FP8] | {"config_groups": None}],
)
def test_weights_that_were_saved_as_they_were_have_no_scheme(tmp_path, config):
    assert scheme_of(tmp_path, config) is None


@pytest.mark.parametrize(
    ("name", "config", "expected"),
    [
        (GPTQ, {"group_size": -1, "dynamic": {"-:.*down_proj": {}}}, "int4"),
        (GPTQ, {"group_size": 16}, "int8"),
        (GPTQ, {"dynamic": {".*k_proj": {"group_size": 128}}}, "int8"),
        ("gptqmodel-2bit", {}, "int4"),
        ("gptqmodel-8bit-rows", {}, "int8"),
        ("compressed-int4-shuffled", {}, "int4"),
        ("compressed-int8", {}, "int8"),
        ("transformers-fp8-whole", {}, "fp8"),
        ("transformers-fp8-blocks", {}, PublishedFormat("block-fp8", 1.125)),
        ("compressed-fp8-ragged-blocks", {}, "int8"),
    ],
)
def test_it_runs_in_a_format_that_holds_it_or_else_in_int8(tmp_path, name, config, expected):
    assert own_format(scheme_of(tmp_path, CONFIGS[name] | config)) == expected


@pytest.mark.parametrize(
    ("name", "config", "cause"),
    [
        (GPTQ, {"quant_method": "bitsandbytes"}, "bitsandbytes"),
        (GPTQ, {"bits": 3}, "3.*bits"),
        (GPTQ, {"bits": 8}, "qweight has shape"),
        (GPTQ, {"group_size": 64}, "scales has shape"),
        (GPTQ, {"group_size": 10**30}, "group_size"),
        (GPTQ, {"is_marlin_format": True}, "Marlin"),
        (GPTQ, {"format": "bitblas"}, "bitblas"),
        (GPTQ, {"pack_dtype": "int16"}, "pack_dtype"),
        (GPTQ, {"rotation": "hadamard"}, "rotation"),
        (AWQ, {"version": "gemv"}, "gemv"),
        (AWQ, {"version": None, "format": "gemv_fast"}, "gemv_fast"),
        (AWQ, {"backend": "llm-awq"}, "llm-awq"),
        (AWQ, {"quant_method": "fp8"}, "qweight, which no quantization_config explains"),
        (PACKED, {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        (PACKED, {"config_groups": {"a": group(type="float", num_bits=4)}}, "floats of 4 bits"),
        (FP8, {"config_groups": {"a": group(type="float", symmetric=False)}}, "symmetric"),
        (PACKED, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (PACKED, {"transform_config": {"config_groups": {}}}, "transform_config"),
        (FP8, {"format": "dense"}, "does not say how it is scaled"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_with_its_cause(tmp_path, name, config, cause):
    with pytest.raises(ModelError, match=cause):
        check(tmp_path, name, config)


@pytest.mark.parametrize("config", ["gptq", 4, ["awq"], {"bits": 4, "group_size": 64}, {"quant_method": []}])
def test_a_config_that_names_no_method_is_refused(tmp_path, config):
    with pytest.raises(ModelError, match=r"config\.json is not supported"):
        scheme_of(tmp_path, config)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        (GPTQ, {"g_idx": torch.arange(64)}, "g_idx does not put 32 columns in each group"),
        (GPTQ, {"qweight": torch.zeros(8, 64)}, "packs into int32"),
        (AWQ, {"qzeros": None}, "no tensor layer.qzeros"),
        ("compressed-packed-zeros", {"weight_zero_point": None}, "no tensor layer.weight_zero_point"),
        (FP8, {"weight": torch.zeros(64, 64)}, "not fp8 or int8"),
        (FP8, {"weight_scale": torch.ones(64, 1, dtype=torch.uint8)}, "scales must be floats"),
        ("transformers-fp8-whole", {"weight": torch.ones(8, 64, dtype=torch.int8)}, "its method is fp8"),
    ],
)
def test_tensors_that_do_not_fit_their_method_are_refused(tmp_path, name, changes, cause):
    with pytest.raises(ModelError, match=cause):
        check(tmp_path, name, **changes)


@pytest.fixture(scope="module")
def square_model(tmp_path_factory):
    """Each of its layers has the shape of the larger samples."""
    folder = tmp_path_factory.mktemp("square")
    return write_checkpoint(folder, intermediate_size=64, num_key_value_heads=4, num_hidden_layers=1)


def publish(original, folder, name, others):
    """Two copies of a model: one with sample `name` for its layers, or else `others`, and one dense."""
    published, dense = (shutil.copytree(original, folder / copy) for copy in ("published", "dense"))
    tensors = load_file(original / "model.safetensors")
    matrices = dict(tensors)
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        if chosen := others.get(key.split(".")[-2], name):
            parts, matrices[key] = sample(chosen)
            del tensors[key]
            tensors |= {key.removesuffix("weight") + part: one.clone() for part, one in parts.items()}
    save_file(matrices, dense / "model.safetensors")
    shards = {key: f"{index % 2}.safetensors" for index, key in enumerate(tensors)}  # they split layers
    for shard in set(shards.values()):
        save_file({key: one for key, one in tensors.items() if shards[key] == shard}, published / shard)
    (published / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    edit_json(published / "config.json", quantization_config=CONFIGS[name])
    return published, dense


@pytest.mark.parametrize(
    ("name", "others", "asked", "runs_in", "tolerance"),
    [
        (GPTQ, {}, None, "int4", 0.03),
        (OTHER_GPTQ, {"k_proj": GPTQ, "up_proj": None}, None, "int4", 0.03),
        (AWQ, {}, None, "int4", 0.03),
        (FP8, {"v_proj": None}, None, "fp8", 0.03),
        ("compressed-packed-8bit", {}, None, "int8", 0.04),
        (GPTQ, {}, "none", "float32", 1e-5),
        (GPTQ, {}, "int8", "int8", 0.04),
        (AWQ, {}, "fp8", "fp8", 0.1),
        (FP8, {}, "int4", "int4", 0.3),
    ],
)
def test_a_model_gives_the_logits_of_its_dense_twin(
    square_model, tmp_path, monkeypatch, name, others, asked, runs_in, tolerance
):
    monkeypatch.setattr(calibration, "SAMPLE_LENGTH", 16)
    published, dense = publish(square_model, tmp_path, name, others)
    settings = {"weights_dir": str(tmp_path / "kept"), "device": "cpu", "threads": 1, "kv_cache_tokens": 64}
    llm, twin = LLM(published, quantization=asked, **settings), LLM(dense, quantization="none", **settings)
    assert f"{runs_in} weights" in llm.description
    logits, expected = (all_logits(one, list(b"Salt is a mineral.")) for one in (llm, twin))
    assert (logits - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("name", [GPTQ, AWQ, FP8])
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_text"])
def test_so_do_experts_and_queries_that_are_stored_with_their_gates(tmp_path, family, name):
    side = len(sample(name)[1])
    sizes = {"hidden_size": side, "intermediate_size": side, "num_hidden_layers": 1, "head_dim": side // 4}
    if family == "qwen3_moe":
        own, others = {"moe_intermediate_size": side, "num_key_value_heads": 4}, {}
    else:
        own = {
            "num_attention_heads": 2,
            "layer_types": ["full_attention"],
            "rope_parameters": {"partial_rotary_factor": 0.5},
        }
        others = dict.fromkeys(["k_proj", "v_proj", "o_proj"])
    original = write_checkpoint(tmp_path / "original", family=family, initializer_range=0.05, **sizes | own)
    published, dense = publish(original, tmp_path, name, others)
    llm, twin = LLM(published, device="cpu"), LLM(dense, device="cpu", quantization="none")
    logits, expected = (all_logits(one, list(b"Salt is a mineral.")) for one in (llm, twin))
    assert (logits - expected).norm() < 0.03 * expected.norm()
