import shutil

import pytest
import torch
from transformers import LlamaForCausalLM

from harness.checkpoints import edit_json, write_checkpoint
from saltgate.engine import LLM, ModelError
from saltgate.engine.runtime.spans import TokenSpan
from tests.support.engines import all_logits

TOKENS = torch.randint(256, (150,), generator=torch.Generator().manual_seed(0)).tolist()
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "grouped queries": {},
    "one KV head": {"num_key_value_heads": 1},
    "no grouping": {"num_key_value_heads": 4},
    "tied head": {"tie_word_embeddings": True},
    "shards": {"shard_size": "60KB"},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "own head size": {"head_dim": 24},
    "linear RoPE": {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 5000.0}},
    "llama3 RoPE": {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 5000.0}},
}


def oracle_logits(folder):
    with torch.no_grad():
        return LlamaForCausalLM.from_pretrained(folder)(torch.tensor([TOKENS])).logits[0]


def relative_error(llm, expected):
    return (all_logits(llm, TOKENS) - expected).norm() / expected.norm()


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(tmp_path, variant):
    expected = oracle_logits(write_checkpoint(tmp_path, **VARIANTS[variant]))
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == (variant == "shards")
    for kernels in ("reference", "auto"):
        assert (
            relative_error(LLM(tmp_path, quantization="none", dtype="float32", kernels=kernels), expected)
            < 1e-5
        )


def test_a_config_from_before_transformers_5_means_the_same(tmp_path):
    expected = oracle_logits(write_checkpoint(tmp_path, **VARIANTS["llama3 RoPE"]))
    edit_json(tmp_path / "config.json", rope_parameters=None, rope_scaling=LLAMA3_ROPE, rope_theta=5000)
    assert relative_error(LLM(tmp_path, quantization="none", dtype="float32"), expected) < 1e-5


@pytest.mark.parametrize("kernels", ["reference", "auto"])
@pytest.mark.parametrize(
    ("quantization", "dtype", "tolerance"),
    [("none", "float16", 0.01), ("none", "bfloat16", 0.05), ("int8", "auto", 0.08), ("fp8", "auto", 0.25)],
)
def test_narrower_formats_stay_close(tiny_model, kernels, quantization, dtype, tolerance):
    llm = LLM(tiny_model, quantization=quantization, dtype=dtype, kernels=kernels)
    assert 1e-5 < relative_error(llm, oracle_logits(tiny_model)) < tolerance


@pytest.mark.parametrize("kernels", ["reference", "auto"])
def test_keys_and_values_are_narrowed_apart(tiny_model, kernels):
    expected, errors, sizes = oracle_logits(tiny_model), [], []
    for wanted in (
        {},
        {"value_cache_dtype": "int4"},
        {"key_cache_dtype": "int4", "value_cache_dtype": "int4"},
    ):
        llm = LLM(
            tiny_model, quantization="none", dtype="float32", kernels=kernels, kv_cache_dtype="int8", **wanted
        )
        errors.append(relative_error(llm, expected))
        sizes.append(llm._core._runner.pages[0].block_bytes)
    assert 1e-3 < errors[0] < 0.05 < errors[1] < errors[2] < 0.5
    assert sizes == [2 * 2 * 16 * (width + 8) for width in (32, 24, 16)]  # layers, heads, tokens; two scales
    assert "int4 keys, int4 values" in llm.description


@pytest.mark.parametrize("kernels", ["reference", "auto"])
def test_a_narrow_block_that_left_the_device_comes_back_whole(tiny_model, kernels):
    one, other = (
        LLM(tiny_model, kernels=kernels, key_cache_dtype="fp8", value_cache_dtype="int4")._core._runner
        for _ in range(2)
    )
    with torch.inference_mode():
        one.states([TokenSpan(TOKENS, [0, 1, 2], 0, 32)])
        other.pages[0].write([5, 3], one.pages[0].read([0, 1]))
        assert torch.equal(
            one.states([TokenSpan(TOKENS, [0, 1, 2], 32, 40)]),
            other.states([TokenSpan(TOKENS, [5, 3, 0], 32, 40)]),
        )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is not supported"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes.*reads GPTQ, AWQ, FP8"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"intermediate_size": 128}, "gate_proj.weight has shape"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused(tiny_model, tmp_path, change, cause):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    edit_json(folder / "config.json", **change)
    with pytest.raises(ModelError, match=cause):
        LLM(folder)


def test_biases_that_the_config_denies_are_not_dropped(tmp_path):
    edit_json(write_checkpoint(tmp_path, mlp_bias=True) / "config.json", mlp_bias=False)
    with pytest.raises(ModelError, match=r"has model.layers.0.mlp.gate_proj.bias, but config.json"):
        LLM(tmp_path)


def test_a_lone_weights_file_may_have_any_name(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-128g.safetensors")
    assert relative_error(LLM(folder, quantization="none", dtype="float32"), oracle_logits(tiny_model)) < 1e-5


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_damaged_or_missing_file_is_named(tiny_model, tmp_path, name):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / name).write_bytes((folder / name).read_bytes()[:100])
    with pytest.raises(ModelError, match=f"cannot read .*{name}"):
        LLM(folder)
    (folder / name).unlink()
    with pytest.raises(ModelError, match=f"has no {name}"):
        LLM(folder)
