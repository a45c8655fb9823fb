"""What is particular to latent attention. `test_families.py` has what every family must do."""

import json
import shutil
from queue import SimpleQueue

import pytest
import torch
from safetensors.torch import load_file, save_file

from harness.checkpoints import edit_json, write_checkpoint
from saltgate.engine import LLM, ModelError
from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.config import EngineConfig, TierConfig
from saltgate.engine.devices.shard import Shard
from saltgate.engine.formats.sizes import KVFormats
from saltgate.engine.loading.source import ModelSource
from saltgate.engine.loading.stored_pages import StoredPages
from saltgate.engine.messages import Endpoint, Peer
from saltgate.engine.models.families import read_plan
from tests.engine.models.test_families import EXACT, MOST_ERROR, TOKENS, error_of, expected_logits, oracle
from tests.engine.test_kv_formats import ONE_TOKEN, PROMPT, assert_as_computed, finish, lease
from tests.support.engines import all_logits

LAYERS, LATENT, ROPE = 2, 48, 16
YARN = {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096}
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "vocab_size": 129_280,
    "hidden_size": 7168,
    "intermediate_size": 18_432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 163_840,
    "rope_scaling": YARN | {"factor": 40, "beta_fast": 32, "beta_slow": 1},
}
KIMI_K2 = DEEPSEEK_V3 | {
    "model_type": "kimi_k2",
    "vocab_size": 163_840,
    "num_attention_heads": 64,
    "first_k_dense_replace": 1,
    "n_routed_experts": 384,
    "n_group": 1,
    "topk_group": 1,
    "max_position_embeddings": 131_072,
    "rope_scaling": YARN | {"factor": 32.0, "beta_fast": 1.0, "beta_slow": 1.0},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has no experts, since a token that rounding sends to another would hide the cache's error."""
    return write_checkpoint(tmp_path_factory.mktemp("latent"), family="deepseek_v3", first_k_dense_replace=2)


@pytest.fixture
def start(model):
    # The other instruction sets round in ways of their own, which would add to the formats' difference.
    usual = {
        "device": "cpu",
        "kernels": "portable",
        "dtype": "bfloat16",
        "threads": 1,
        "kv_cache_tokens": 160,
    }
    return lambda **settings: LLM(model, **usual | settings)


@pytest.mark.parametrize("kernels", ["reference", "portable"])
@pytest.mark.parametrize(
    ("formats", "token_bytes"),
    [
        ({"kv_cache_dtype": "none"}, 2 * (LATENT + ROPE)),
        ({"kv_cache_dtype": "int8"}, (LATENT + 4) + (ROPE + 4)),
        ({"key_cache_dtype": "none", "value_cache_dtype": "int4"}, (LATENT // 2 + 4) + 2 * ROPE),
    ],
)
def test_the_cache_holds_only_a_latent_and_a_rope_key_for_each_token(start, kernels, formats, token_bytes):
    [pages] = start(kernels=kernels, **formats)._core._runner.pages
    assert sum(tensor.nbytes for tensor in pages._rows) == 160 * LAYERS * token_bytes
    assert len(pages.read([0])[0]) == 16 * LAYERS * token_bytes


@pytest.mark.parametrize(
    ("config", "weights", "context"), [(DEEPSEEK_V3, 671e9, 163_840), (KIMI_K2, 1026e9, 131_072)]
)
def test_the_published_sizes(tmp_path, config, weights, context):
    (tmp_path / "config.json").write_text(json.dumps(config))
    plan = read_plan(Checkpoint(tmp_path))
    assert (plan.weight_bytes("none", 1), plan.positions) == (pytest.approx(weights, rel=1e-3), context)
    kv_b_proj, table = 61 * 512 * config["num_attention_heads"] * 256, config["vocab_size"] * 7168
    assert plan.weight_bytes("int8", 2) - plan.weight_bytes("int8", 1) == table + kv_b_proj
    assert plan.page_bytes(1, KVFormats("bfloat16", "bfloat16")) == {"full": 61 * (512 + 64) * 2}


@pytest.mark.parametrize(
    ("settings", "most"),
    [
        ({"kv_cache_dtype": "int8"}, 0.04),
        ({"kv_cache_dtype": "fp8"}, 0.15),
        ({"kv_cache_dtype": "int4"}, 0.45),
        ({"quantization": "fp8"}, 0.3),
    ],
    ids=str,
)
def test_narrow_formats_stay_close(model, settings, most):
    assert (
        MOST_ERROR < error_of(model, expected_logits(oracle(model), TOKENS), device="cpu", **settings) < most
    )


def test_a_lease_comes_back_from_ram(start):
    llm = start(tiers=TierConfig(ram_tokens=160))
    lease(llm)
    llm.generate([TOKENS], ONE_TOKEN)  # which takes every block of the device
    assert_as_computed(llm)


def test_a_peer_sends_its_pages(start):
    def fetch_remote(names):
        sent = SimpleQueue()
        sender._core.scheduler.caches.send_to_peer(names, lambda pages: sent.put(list(pages)))
        yield from sent.get()

    sender, receiver = start(), start()
    finish(sender)
    assert finish(receiver, fetch_remote, peer=Peer(Endpoint("127.0.0.1", 0), 48, 60_000)) == 48
    assert_as_computed(receiver)


def test_an_unquantized_page_is_converted_to_what_int8_would_have_stored(model):
    def first_page(cache):
        settings = {"device": "cpu", "dtype": "bfloat16", "kv_cache_dtype": cache, "max_model_len": 16}
        source = ModelSource(EngineConfig(model=str(model), **settings))
        runner = source.runner_for(source.load(), sequences=1)
        runner.read_alone(PROMPT[:16], 16)
        pages = StoredPages(runner.pages[0], source.plan.cache_specs(Shard()), 16, source.placement)
        return pages, pages.read([0])[0]

    (_, wide), (pages, narrow) = first_page("none"), first_page("auto")
    # Of the first layer, whose input does not depend on the format: keys, their scales, and latents.
    converted, stored = (
        torch.frombuffer(bytearray(page), dtype=torch.int8)[: 16 * (ROPE + 4 + LATENT)]
        .int()
        .split([16 * ROPE, 16 * 4, 16 * LATENT])
        for page in (pages.converted(wide), narrow)
    )
    assert max((converted[part] - stored[part]).abs().max() for part in (0, 2)) <= 1


@pytest.mark.own_network
def test_ranks_store_a_page_once_and_all_get_it_back(start, tmp_path):
    tiers = TierConfig(disk_tokens=None, folder=str(tmp_path))
    ranks = start(tensor_parallel_size=2, tiers=tiers, **EXACT)
    lease(ranks)
    assert len(ranks._core._runner.pages[0].read([0])[0]) == 16 * LAYERS * (LATENT + ROPE) * 4
    ranks.generate([TOKENS], ONE_TOKEN)  # which takes every block of the device
    assert_as_computed(ranks)
    assert_as_computed(start(tiers=tiers, **EXACT))


def test_steps_are_replayed_beside_quantized_weights_of_any_dtype(start):
    llm = start(dtype="float16")
    assert torch.equal(all_logits(llm, TOKENS[:9], 1), all_logits(llm, TOKENS[:9]))
    assert llm._core._runner._graphs._by_size


def test_all_that_can_be_offloaded_gives_the_same_logits(model, start):
    most = sum(read_plan(Checkpoint(model)).offloadable("int8", 2).values())
    assert torch.equal(all_logits(start(cpu_offload_gb=most / 2**30), TOKENS), all_logits(start(), TOKENS))


@pytest.mark.parametrize("model_type", ["deepseek_v3", "kimi_k2", "kimi_k25"])
def test_checkpoints_as_they_are_published(model, tmp_path, model_type):
    """They have older keys, and tensors that no layer reads."""
    folder = shutil.copytree(model, tmp_path / "model")
    older = {"rope_parameters": None, "rope_theta": 50_000.0, "rope_scaling": KIMI_K2["rope_scaling"]}
    edit_json(folder / "config.json", **older, num_nextn_predict_layers=1, topk_method="noaux_tc")
    expected = expected_logits(oracle(folder), TOKENS)
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(model / "model.safetensors")
    for unread in ("2.eh_proj.weight", "2.shared_head.head.weight", "0.self_attn.rotary_emb.inv_freq"):
        tensors[f"model.layers.{unread}"] = torch.ones(3)
    config["model_type"] = model_type
    if model_type == "kimi_k25":
        config = {"model_type": model_type, "text_config": config | {"model_type": "kimi_k2"}}
        tensors = {f"language_model.{name}": one for name, one in tensors.items()}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    assert error_of(folder, expected) < MOST_ERROR


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"kv_lora_rank": 511}, "kv_lora_rank and qk_rope_head_dim must be even"),
        ({"partial_rotary_factor": 0.5}, "no partial_rotary_factor"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, change, cause):
    (tmp_path / "config.json").write_text(json.dumps(DEEPSEEK_V3 | change))
    with pytest.raises(ModelError, match=cause):
        read_plan(Checkpoint(tmp_path))
