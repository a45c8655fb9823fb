"""What `test_families.py` does not show of these: their published configs, and layers that share a cache."""

import json
import logging

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from harness.checkpoints import tiny_settings, write_checkpoint, write_tokenizer
from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.formats.sizes import KVFormats
from saltgate.engine.models.families import read_plan
from tests.engine.models.test_families import MOST_ERROR, TOKENS, error_of, expected_logits, oracle


def gemma4(layers, hidden, inner, heads, kv_heads, *, period=6, model_type="gemma4", **own):
    text = {
        "model_type": f"{model_type}_text",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 256,
        "global_head_dim": 512,
        "layer_types": (["sliding_attention"] * (period - 1) + ["full_attention"]) * (layers // period),
        "rope_parameters": {
            "full_attention": {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"},
            "sliding_attention": {"rope_theta": 1e4, "rope_type": "default"},
        },
        "final_logit_softcapping": 30.0,
        "num_global_key_value_heads": None,
        "num_experts": None,
        "use_bidirectional_attention": None,
    }
    return {"model_type": model_type, "dtype": "bfloat16", "text_config": text | own}


LARGE = {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
YARN = {"rope_type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0}
GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "vocab_size": 201_088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 24,
    "num_attention_heads": 64,
    "num_local_experts": 32,
    "experts_per_token": 4,
    "rope_theta": 150_000,
    "rope_scaling": YARN | {"factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False},
}
MINISTRAL_8B = {
    "model_type": "ministral3",
    "vocab_size": 131_072,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 34,
    "num_attention_heads": 32,
    "sliding_window": None,
    "tie_word_embeddings": False,
    "rope_parameters": YARN
    | {"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16_384, "rope_theta": 1e6}
    | {"llama_4_scaling_beta": 0.1, "mscale": 1.0, "mscale_all_dim": 1.0},
}
# With the channels of keys that a token has in layers without a window, and in those with one.
PUBLISHED = {
    "E2B": (
        gemma4(35, 1536, 6144, 8, 1, period=5, num_kv_shared_layers=20, use_double_wide_mlp=True),
        3 * 512,
        12 * 256,
    ),
    "E4B": (gemma4(42, 2560, 10_240, 8, 2, num_kv_shared_layers=18), 4 * 2 * 512, 20 * 2 * 256),
    "12B": (
        gemma4(48, 3840, 15_360, 16, 8, model_type="gemma4_unified", num_global_key_value_heads=1, **LARGE),
        8 * 512,
        40 * 8 * 256,
    ),
    "26B-A4B": (
        gemma4(30, 2816, 2112, 16, 8, num_global_key_value_heads=2, **LARGE, **EXPERTS),
        5 * 2 * 512,
        25 * 8 * 256,
    ),
    "31B": (
        gemma4(60, 5376, 21_504, 32, 16, num_global_key_value_heads=4, **LARGE),
        10 * 4 * 512,
        50 * 16 * 256,
    ),
    "gpt-oss-20b": (GPT_OSS_20B, 12 * 8 * 64, 12 * 8 * 64),
    "Ministral 3 8B": (
        {"model_type": "mistral3", "dtype": "bfloat16", "text_config": MINISTRAL_8B},
        34 * 8 * 128,
        0,
    ),
}


@pytest.mark.parametrize(("config", "full", "window"), PUBLISHED.values(), ids=PUBLISHED)
def test_published_sizes_are_planned_with_their_weights_and_only_their_own_caches(
    tmp_path, config, full, window
):
    (tmp_path / "config.json").write_text(json.dumps(config))
    plan = read_plan(Checkpoint(tmp_path))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config.get("text_config", config)))
    matrices = [one for name, one in model.named_parameters() if one.dim() > 1 and "bias" not in name]
    assert (plan.dtype, plan.weight_bytes("none", 1)) == ("bfloat16", sum(one.numel() for one in matrices))
    pages = plan.page_bytes(1, KVFormats("bfloat16", "bfloat16"))
    assert (pages["full"], pages.get("window", 0)) == (4 * full, 4 * window)


@pytest.mark.parametrize("model_type", ["gemma4", "gemma4_unified"])
def test_gemma_4_as_it_is_published_serves_text_and_says_so(tmp_path, caplog, model_type):
    family = f"{model_type}_text"
    config = AutoConfig.for_model(model_type, text_config=tiny_settings(family, model_type=family))
    AutoModelForImageTextToText.from_config(config).save_pretrained(write_tokenizer(tmp_path))
    expected = expected_logits(oracle(tmp_path, AutoModelForImageTextToText), TOKENS)
    saved = json.loads((tmp_path / "config.json").read_text())
    del saved["text_config"]["per_layer_config"]
    saved["text_config"] |= tiny_settings(family)
    (tmp_path / "config.json").write_text(json.dumps(saved | {"vision_config": {"hidden_size": 16}}))
    with caplog.at_level(logging.WARNING):
        assert error_of(tmp_path, expected) < MOST_ERROR
    assert f"served without images: the vision tower of {model_type} is not supported" in caplog.text


@pytest.mark.parametrize("is_tied", [True, False])
def test_ministral_3s_head_is_the_embeddings_unless_it_has_its_own(tmp_path, is_tied):
    folder = write_checkpoint(tmp_path, family="ministral3", tie_word_embeddings=is_tied)
    expected = expected_logits(oracle(folder), TOKENS)
    text = json.loads((folder / "config.json").read_text())
    del text["tie_word_embeddings"]
    (folder / "config.json").write_text(json.dumps({"model_type": "mistral3", "text_config": text}))
    assert error_of(folder, expected) < MOST_ERROR
