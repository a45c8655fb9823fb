"""Each family against transformers, in every way that the engine can come to a token's logits."""

import json
import time
from functools import cache

import pytest
import torch
from msgspec.structs import replace
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from harness.checkpoints import (
    FAMILIES,
    VOCAB_SIZE,
    WINDOW,
    edit_json,
    tiny_settings,
    write_checkpoint,
    write_tokenizer,
)
from saltgate.engine import LLM, ModelError, SamplingParams
from saltgate.engine.config import TierConfig
from saltgate.engine.devices import machine, placement
from saltgate.engine.loading import drafters
from saltgate.engine.messages import Generate, RetainedRange, Retention
from saltgate.engine.models.plan import ModelPlan
from tests.engine.distributed.test_shards import Ranks
from tests.support.engines import ScriptedDrafter, all_logits, note_logits
from tests.support.kernels import TRITON_DEVICE

TOKENS = torch.randint(256, (150,), generator=torch.Generator().manual_seed(0)).tolist()
EXACT = {"quantization": "none", "dtype": "float32", "speculative": "off"}
GREEDY = SamplingParams(max_tokens=20, temperature=0, ignore_eos=True)
MOST_ERROR = 1e-4
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
GROWING = YARN | {"rope_theta": 1e6, "llama_4_scaling_beta": 0.4}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 48}
VARIANTS = {
    "gemma4 with experts": (
        "gemma4_text",
        GEMMA4_EXPERTS
        | {
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "num_kv_shared_layers": 0,
            "hidden_size_per_layer_input": 0,
        },
    ),
    "gemma4 with heads of 512, shared by several": (
        "gemma4_text",
        {
            "num_hidden_layers": 6,
            "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 3,
            "num_key_value_heads": 1,
            "global_head_dim": 512,
            "attention_bias": True,
            "final_logit_softcapping": None,
        },
    ),
    "gemma4_unified": ("gemma4_unified_text", {}),
    "gpt_oss": ("gpt_oss", {}),
    "gpt_oss of another shape": (
        "gpt_oss",
        {
            "layer_types": ["full_attention", "sliding_attention"],
            "num_attention_heads": 8,
            "num_key_value_heads": 1,
            "swiglu_alpha": 1.2,
            "rope_parameters": dict(YARN),
        },
    ),
    "ministral3": ("ministral3", {"rope_parameters": GROWING | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
    "ministral3 with a window": (
        "ministral3",
        {
            "rope_parameters": GROWING | {"original_max_position_embeddings": 20},
            "sliding_window": WINDOW,
            "head_dim": 16,
        },
    ),
    "smollm3 with its original context at the top": (
        "smollm3",
        {"rope_parameters": dict(YARN), "original_max_position_embeddings": 512},
    ),
    "granite": ("granite", {"tie_word_embeddings": True, "mlp_bias": True}),
    "smollm3 by a list": ("smollm3", {"no_rope_layers": [0, 1], "num_key_value_heads": 1}),
    "deepseek_v3 yarn": (
        "deepseek_v3",
        {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}, "attention_bias": True},
    ),
    "deepseek_v3 with whole queries and RoPE in halves": (
        "deepseek_v3",
        {"q_lora_rank": None, "rope_interleave": False, "kv_lora_rank": 22, "qk_rope_head_dim": 6},
    ),
    "deepseek_v3 with the published heads": (
        "deepseek_v3",
        {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    ),
    "glm4_moe_lite": ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense"]}),
    "qwen2 yarn": ("qwen2", {"rope_parameters": YARN | {"rope_theta": 5000.0}}),
    "qwen2 late window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 17, "max_window_layers": 1},
    ),
    "qwen3 own yarn": (
        "qwen3",
        {"rope_parameters": YARN | {"attention_factor": 1.3, "beta_fast": 4, "truncate": False}},
    ),
    "qwen3 yarn with mscale": ("qwen3", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.7}}),
    "qwen3 bias and tied head": ("qwen3", {"attention_bias": True, "tie_word_embeddings": True}),
    "mistral without a window": ("mistral", {"sliding_window": None}),
    "mixtral with a window": ("mixtral", {"sliding_window": WINDOW}),
    "qwen3_moe renormalized": ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [1]}),
    "qwen3_moe every other layer": ("qwen3_moe", {"decoder_sparse_step": 2}),
    "glm4_moe": ("glm4_moe", {}),
    "glm4_moe in groups": (
        "glm4_moe",
        {
            "n_group": 4,
            "topk_group": 2,
            "routed_scaling_factor": 2.5,
            "use_qk_norm": True,
            "n_shared_experts": 2,
        },
    ),
    "glm4_moe not renormalized": (
        "glm4_moe",
        {"norm_topk_prob": False, "first_k_dense_replace": 0, "attention_bias": False, "head_dim": 16},
    ),
    "qwen3_5_moe": ("qwen3_5_moe_text", {}),
    "qwen3_5_moe of many": (
        "qwen3_5_moe_text",
        {"num_experts": 40, "num_experts_per_tok": 10, "moe_intermediate_size": 8},
    ),
    "qwen3_5 bias": ("qwen3_5_text", {"attention_bias": True, "linear_conv_kernel_dim": 3}),
}

every_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda family: write_checkpoint(tmp_path_factory.mktemp(family), family=family))


@cache
def oracle(folder, kind=AutoModelForCausalLM):
    return kind.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def expected_logits(model, tokens):
    return model(torch.tensor([tokens])).logits[0]


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def error_of(folder, expected, **settings):
    return relative_error(all_logits(LLM(folder, **EXACT | settings), TOKENS), expected)


@pytest.fixture
def check_draws(monkeypatch):
    """Compares the logits that each token was drawn from, and returns their number."""
    noted = note_logits(monkeypatch)

    def check(folder):
        rows = {}
        for sequence, before, row in noted:
            if before == sequence.tokens[:-1][: len(before)]:  # or it followed a wrong draft
                rows.setdefault(sequence, {})[len(before) - 1] = row
        for sequence, by_position in rows.items():
            expected = expected_logits(oracle(folder), sequence.tokens)
            for position, row in by_position.items():
                assert relative_error(row, expected[position, : len(row)]) < MOST_ERROR
        return sum(map(len, rows.values()))

    return check


@every_family
@pytest.mark.parametrize("kernels", ["reference", "auto"])
def test_whole_and_chunked(checkpoint, family, kernels):
    llm, expected = (
        LLM(checkpoint(family), kernels=kernels, **EXACT),
        expected_logits(oracle(checkpoint(family)), TOKENS),
    )
    for chunk_size in (len(TOKENS), 37):
        assert relative_error(all_logits(llm, TOKENS, chunk_size), expected) < MOST_ERROR


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
def test_a_norm_adds_its_offset_in_float32_as_on_a_gpu(checkpoint, family, monkeypatch):
    monkeypatch.setattr(placement.Placement, "activation_dtype", torch.bfloat16)
    model = LLM(checkpoint(family), kernels="reference", **EXACT)._core._runner.model
    x = torch.randn(9, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert torch.equal(model._norm(x, None), oracle(checkpoint(family)).model.norm(x))


@every_family
def test_batched_and_from_a_cached_prefix(checkpoint, family, check_draws):
    llm = LLM(checkpoint(family), max_num_batched_tokens=40, **EXACT)
    first, *_ = llm.generate([TOKENS[:120], TOKENS[3:70], TOKENS[:1]], GREEDY)
    reply = TOKENS[:120] + first.choices[0].token_ids
    reused = [
        llm.generate([prompt], GREEDY)[0].reused_tokens
        for prompt in (TOKENS[:120], [*reply, 7], [*TOKENS[:70], 1], [*TOKENS[:70], 2])
    ]
    # Running state is there only where it was saved, which it is once a prefix is seen to branch.
    assert reused == [112, 128, 0 if family == "qwen3_5_text" else 64, 64]
    assert check_draws(checkpoint(family)) == 7 * 20


@every_family
def test_from_disk(checkpoint, family, check_draws, tmp_path):
    def start():
        return LLM(checkpoint(family), tiers=TierConfig(disk_tokens=None, folder=str(tmp_path)), **EXACT)

    writer, until_ms = start()._core, int(time.time() + 3600) * 1000
    retained = [
        RetainedRange(0, 128, until_ms),
        RetainedRange(64, 64, until_ms),
        RetainedRange(128, 128, until_ms),
    ]
    writer.add(Generate("", TOKENS, GREEDY, b"", retention=Retention("owner", 0, new=retained)))
    while writer.request_count:
        writer.step()
    writer.tiers.transfers.flush()
    reused = [start().generate([TOKENS[:length]], GREEDY)[0].reused_tokens for length in (140, 90)]
    assert reused == [128, 64 if family == "qwen3_5_text" else 80]
    assert check_draws(checkpoint(family)) == 3 * 20


@every_family
@pytest.mark.parametrize("works_ahead", [False, True])
def test_an_echo_in_chunks_beside_its_cached_prefix_and_preempted(
    checkpoint, family, works_ahead, monkeypatch
):
    def preempting_once():
        if not scheduler.preemptions and scheduler.running and scheduler.running[0].computed > 50:
            scheduler._preempt(scheduler.running[0])
        return step()

    llm, prompts = (
        LLM(checkpoint(family), max_num_batched_tokens=70, **EXACT),
        [TOKENS, TOKENS[:40], TOKENS[:1]],
    )
    [plain] = llm.generate([TOKENS], GREEDY)
    llm._core._works_ahead, scheduler, step = works_ahead, llm._core.scheduler, llm._core.step
    monkeypatch.setattr(llm._core, "step", preempting_once)
    completions = llm.generate(prompts, replace(GREEDY, echo=True, logprobs=2, n=2))
    assert scheduler.preemptions == 1
    assert completions[0].choices[1].token_ids == plain.choices[0].token_ids
    for prompt, completion in zip(prompts, completions, strict=True):
        tokens, (first, *rest) = prompt + completion.choices[1].token_ids, completion.choices[1].logprobs
        expected = expected_logits(oracle(checkpoint(family)), tokens[:-1])[:, :VOCAB_SIZE].log_softmax(-1)
        assert (completion.reused_tokens, first.chosen.logprob, first.top) == (0, None, [])
        assert [one.chosen.token_id for one in (first, *rest)] == tokens
        for entry, row in zip(rest, expected, strict=True):
            wanted = [float(row[entry.chosen.token_id]), *row.topk(2).values.tolist()]
            assert [one.logprob for one in (entry.chosen, *entry.top)] == pytest.approx(wanted, abs=1e-3)


@every_family
def test_after_preemption(checkpoint, family, check_draws):
    llm = LLM(checkpoint(family), kv_cache_tokens=192, **EXACT)
    llm.generate([TOKENS[at : at + 40] for at in range(4)], SamplingParams(max_tokens=50, ignore_eos=True))
    assert llm._core.scheduler.preemptions >= 2
    assert check_draws(checkpoint(family)) == 4 * 50


@every_family
def test_with_speculation(checkpoint, family, check_draws, monkeypatch):
    def often_right(sequence):
        return reply[sequence.output_length] ^ (sequence.output_length % 5 == 0)

    sampling = SamplingParams(max_tokens=40, temperature=0, ignore_eos=True)
    reply = LLM(checkpoint(family), **EXACT).generate([TOKENS[:50]], sampling)[0].choices[0].token_ids
    monkeypatch.setattr(drafters, "SuffixDrafter", lambda: ScriptedDrafter(often_right))
    monkeypatch.setattr(placement.Placement, "free_rows", 16)
    monkeypatch.setattr(ModelPlan, "unshared_weights", 0)
    llm = LLM(checkpoint(family), **EXACT | {"speculative": "suffix"})
    [drafted] = llm.generate([TOKENS[:50]], sampling)
    assert drafted.drafted_tokens > drafted.accepted_tokens > 20
    assert llm.generate([TOKENS[:50] + reply], GREEDY)[0].reused_tokens == 80
    assert check_draws(checkpoint(family)) == 40 + 40 + 20


@pytest.mark.parametrize("family", ["smollm3", "qwen3_moe", "gemma3_text", "qwen3_5_text", "deepseek_v3"])
def test_on_triton_working_ahead(checkpoint, family, check_draws, monkeypatch):
    triton = pytest.importorskip("saltgate.engine.kernels.triton")
    monkeypatch.setattr(placement, "select_kernels", lambda *_: triton.TritonKernels(TRITON_DEVICE))
    llm = LLM(checkpoint(family), max_num_batched_tokens=24, **EXACT)
    llm._core._works_ahead = True
    llm.generate([TOKENS[: WINDOW + 7], TOKENS[:1]], SamplingParams(max_tokens=3, ignore_eos=True))
    assert check_draws(checkpoint(family)) == 2 * 3


@pytest.mark.parametrize(
    "family", ["qwen2", "qwen3_moe", "gemma3_text", "gemma4_text", "qwen3_5_text", "deepseek_v3"]
)
@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
def test_native_steps_are_replayed_and_do_not_depend_on_the_batch(checkpoint, family, quantization):
    settings = {"device": "cpu", "quantization": quantization, "dtype": "bfloat16"}
    sampling = SamplingParams(max_tokens=20, seed=1, ignore_eos=True, logprobs=3)
    alone = LLM(checkpoint(family), threads=1, **settings)
    crowded = LLM(checkpoint(family), threads=3, max_num_batched_tokens=13, **settings)
    [wanted], [_, actual] = alone.generate([TOKENS], sampling), crowded.generate(["a", TOKENS], sampling)
    assert actual.choices[0].logprobs == wanted.choices[0].logprobs
    assert alone._core._runner._graphs._by_size
    error = relative_error(all_logits(alone, TOKENS), expected_logits(oracle(checkpoint(family)), TOKENS))
    assert error < {"none": 0.1, "int8": 0.15, "int4": 0.6}[quantization]


@pytest.mark.parametrize("variant", VARIANTS)
def test_options(tmp_path, variant):
    family, changes = VARIANTS[variant]
    write_checkpoint(tmp_path, family=family, **changes)
    assert error_of(tmp_path, expected_logits(oracle(tmp_path), TOKENS)) < MOST_ERROR


@pytest.mark.parametrize("variant", ["gemma4 with experts", "gpt_oss", "ministral3 with a window"])
@pytest.mark.own_network
def test_options_on_two_ranks_with_replayed_steps(tmp_path, variant):
    (family, changes), tokens = VARIANTS[variant], TOKENS[:30]
    expected = expected_logits(oracle(write_checkpoint(tmp_path, family=family, **changes)), tokens)
    assert relative_error(Ranks(tmp_path, 2, **EXACT).logits(tokens), expected) < MOST_ERROR
    stepping, at_once = (Ranks(tmp_path, 2, dtype="bfloat16") for _ in range(2))
    assert stepping.logits(tokens, chunk_size=3).equal(at_once.logits(tokens))
    assert all(runner._graphs._by_size for runner in stepping.runners)


@pytest.mark.parametrize(
    ("family", "older"),
    [
        ("qwen2", {"rope_theta": 1e6, "rope_scaling": {"type": "yarn", "factor": 4.0}, "layer_types": None}),
        ("qwen3_moe", {"num_local_experts": None, "num_experts": 8, "rope_theta": 500}),
        ("mixtral", {}),
        ("gpt_oss", {"rope_theta": 150_000, "rope_scaling": YARN | {"truncate": False}, "dtype": None}),
        (
            "gemma3_text",
            {
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
                "rope_local_base_freq": 300.0,
                "layer_types": None,
                "_sliding_window_pattern": None,
                "sliding_window_pattern": 2,
            },
        ),
        ("qwen3_5_text", {"layer_types": None, "full_attention_interval": 2, "partial_rotary_factor": None}),
    ],
)
def test_configs_as_they_were_published(tmp_path, family, older):
    file = write_checkpoint(tmp_path, family=family) / "config.json"
    config = json.loads(file.read_text()) | {"rope_parameters": None} | older
    file.write_text(json.dumps({name: value for name, value in config.items() if value is not None}))
    assert error_of(tmp_path, expected_logits(oracle(tmp_path), TOKENS)) < MOST_ERROR


@pytest.mark.parametrize(
    ("model_type", "family"),
    [
        ("gemma3", "gemma3_text"),
        ("qwen3_5", "qwen3_5_text"),
        ("mistral3", "mistral"),
        ("mistral3", "ministral3"),
    ],
)
def test_the_text_model_of_one_that_takes_images_too(tmp_path, model_type, family):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = tiny_settings(family, model_type=family)
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(write_tokenizer(tmp_path))
    expected = expected_logits(oracle(tmp_path, AutoModelForImageTextToText), TOKENS)
    assert error_of(tmp_path, expected) < MOST_ERROR


def test_a_stored_head_is_used_even_if_the_config_calls_it_tied(tmp_path):
    edit_json(write_checkpoint(tmp_path, family="mistral") / "config.json", tie_word_embeddings=True)
    assert error_of(tmp_path, expected_logits(oracle(tmp_path), TOKENS)) < MOST_ERROR


def test_a_template_and_an_end_are_found_where_models_with_images_have_them(tmp_path):
    write_tokenizer(write_checkpoint(tmp_path, generation={"top_k": 1}), template=None)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages[0].content }}!"}))
    edit_json(tmp_path / "config.json", eos_token_id=None, text_config={"eos_token_id": 7})
    reply = LLM(tmp_path).chat([{"role": "user", "content": "Hi"}], SamplingParams(logit_bias={7: 100}))
    assert (bytes(reply.prompt_token_ids), reply.choices[0].token_ids) == (b"Hi!", [7])


def test_yarn_lengthens_the_context(tmp_path):
    write_checkpoint(tmp_path, family="qwen3", max_position_embeddings=64, rope_parameters=dict(YARN))
    assert "context 256 tokens" in LLM(tmp_path).description


def test_a_model_with_a_window_drafts_for_another(checkpoint):
    folder = checkpoint("gemma3_text")
    llm = LLM(folder, **EXACT | {"speculative": "draft", "draft_model": str(folder)})
    llm._core._speculator.drafter.cost = 0.01
    [drafted], [plain] = (one.generate([TOKENS], GREEDY) for one in (llm, LLM(folder, **EXACT)))
    assert (drafted.text, drafted.drafted_tokens) == (plain.text, drafted.accepted_tokens)
    assert drafted.accepted_tokens
    with pytest.raises(ModelError, match="cannot draft, as it has recurrent layers"):
        LLM(folder, draft_model=str(checkpoint("qwen3_5_text")))


@pytest.mark.parametrize(
    ("family", "change", "cause"),
    [
        ("llama", {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "own code is never run"),
        ("qwen2", {"rope_parameters": {"rope_type": "longrope", "factor": 2}}, "longrope"),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn"}}, "'yarn' has no factor"),
        ("qwen2", {"rope_scaling": "yarn"}, "must be objects"),
        ("qwen3", {"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ("mixtral", {"num_experts_per_tok": 5}, "more than the number of experts"),
        ("mixtral", {"num_local_experts": 5}, r"gate.weight has shape \(4, 64\)"),
        ("granitemoe", {"intermediate_size": 40}, r"input_linear.0..weight has shape \(96, 64\)"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "no tensor model.layers.0.mlp.gate_proj.weight.*download it"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"layer_types": ["full_attention"]}, "an entry for each"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"num_kv_shared_layers": 3}, "leaves layer 1 none like it"),
        ("gemma4_text", {"per_layer_config": {"1": {"sliding_window": 4}}}, "unknown field `sliding_window`"),
        ("gemma4_text", {"enable_moe_block": True}, "needs num_experts"),
        ("gemma4_text", {"rope_scaling": YARN}, "rope_scaling"),
        ("qwen3_5_text", {"layer_types": ["mamba", "full_attention"]}, "mamba"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("smollm3", {"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
        ("deepseek_v3", {"index_topk": 2048}, "index_topk"),
        ("deepseek_v3", {"rope_interleave": None}, "rope_interleave"),
        ("deepseek_v3", {"norm_topk_prob": None}, "norm_topk_prob"),
    ],
)
def test_what_cannot_be_honoured_is_refused_in_one_line(checkpoint, tmp_path, family, change, cause):
    for file in checkpoint(family).iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    (tmp_path / "own.py").write_text("raise SystemExit")
    edit_json(tmp_path / "config.json", **change)
    with pytest.raises(ModelError, match=cause) as refusal:
        LLM(tmp_path)
    assert "\n" not in str(refusal.value)


def test_an_engine_leaves_room_for_the_weights_that_load_after_it(checkpoint, monkeypatch):
    def pool_tokens(to_come):
        llm = LLM(checkpoint("llama"), device="cpu", weight_bytes_to_come=to_come, **EXACT)
        return llm._core.info.tier_sizes.device

    monkeypatch.setattr(machine, "free_memory", lambda: 5 << 20)
    assert (pool_tokens(0), pool_tokens(3 << 20)) == (5120, 2048)
    with pytest.raises(ModelError, match=r"5\.2 MB for the other models.* serve fewer models"):
        pool_tokens(5 << 20)
