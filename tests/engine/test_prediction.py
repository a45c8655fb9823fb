"""`speculative="mtp"`: drafts from the layer for multi-token prediction that a checkpoint brings."""

import json
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from harness.checkpoints import edit_json
from harness.prediction import SCRIPTS, predicted, predicting_model, write_predicting
from saltgate.engine import LLM, ModelError, SamplingParams
from saltgate.engine.config import EngineConfig
from saltgate.engine.devices import machine
from saltgate.engine.fit.check import Fit
from saltgate.engine.fit.model import PlannedModel
from saltgate.engine.models.families import locate_model
from saltgate.engine.runtime.spans import TokenSpan
from tests.engine.test_speculation import EXACT, chi_squared_p, counts
from tests.engine.weights.test_published_models import BLOCKS, in_blocks
from tests.support.hub import NEW, files_in, running_hub, weights_asked_of

TOKENS = list(b"Salt is a mineral that is made of sodium chloride.")
GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
NATIVE = {"device": "cpu", "threads": 1, "kv_cache_tokens": 256}
LAYER = "model.layers.2."


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @cache
    def checkpoint(family, **options):
        return write_predicting(tmp_path_factory.mktemp(family), family, **options)

    return checkpoint


@pytest.fixture
def copy(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("deepseek_v3"), tmp_path / "model")


def rewrite(folder, change):
    save_file(change(load_file(file := folder / "model.safetensors")), file, {"format": "pt"})


def predicts(llm):
    return "MTP speculation" in llm._core.info.description


def eager(llm):
    """Has the layer alone draft, as on hardware where drafts pay and for a model of many layers."""
    speculator = llm._core._speculator
    speculator.lookup, speculator._row_cost = None, 0.15
    speculator._free_rows = speculator.drafter._free_rows = 64
    speculator.drafter.cost /= 50
    return llm


@torch.inference_mode()
def own_logits(llm):
    """Of the layer after each of `TOKENS`, and then of a second draft."""
    target, runner = llm._core._runner, llm._core._speculator.drafter._runner
    rows, blocks = len(TOKENS) - 2, list(range(target.blocks_for(len(TOKENS))))
    runner.keep([TokenSpan(TOKENS, blocks, 0, rows)], target.read_alone(TOKENS[:rows]))
    spans = [[TokenSpan(TOKENS, blocks, at, at + 1)] for at in range(rows + 1)]
    first = [runner.head.logits(runner.read(one)) for one in spans[:-1]]
    runner.predict(spans[-2], runner.read(spans[-2]))
    return torch.cat([*first, runner.head.logits(runner.read(spans[-1]))])


@torch.no_grad()
def their_logits(folder):
    model, tokens = predicting_model(folder), torch.tensor([TOKENS])
    predictor, states = MtpModel.from_pretrained(model), model.model(tokens[:, :-2]).last_hidden_state
    states = torch.cat([states, predicted(predictor, states, tokens[:, 1:-1])[:, -1:]], dim=1)
    return model.lm_head(predicted(predictor, states, tokens[:, 1:]))[0]


@pytest.mark.parametrize(
    "family", ["deepseek_v3", "glm4_moe", "glm4_moe_lite", "qwen3_5_text", "qwen3_5_moe_text"]
)
def test_its_logits_are_those_of_transformers(checkpoint, family):
    llm = LLM(folder := checkpoint(family), speculative="mtp", **EXACT)
    assert (own_logits(llm) - their_logits(folder)).abs().max() < 1e-4


def test_so_are_they_in_block_fp8(copy, tmp_path):
    """As DeepSeek publishes it, with the projection left as it was."""
    published, parts, dense = shutil.copytree(copy, tmp_path / "published"), {}, {}
    for name, tensor in load_file(copy / "model.safetensors").items():
        is_quantized = name.startswith(LAYER) and "eh_proj" not in name
        own, matrix = (is_quantized and in_blocks(name, tensor)) or ({name: tensor}, tensor)
        parts, dense[name] = parts | own, matrix.contiguous()
    rewrite(published, lambda _: parts)
    rewrite(copy, lambda _: dense)
    edit_json(published / "config.json", quantization_config=BLOCKS)
    expected = their_logits(copy)
    assert (own_logits(LLM(published, speculative="mtp", **EXACT)) - expected).abs().max() < 1e-4
    errors = (own_logits(LLM(published, speculative="mtp", **NATIVE)) - expected).norm(dim=1)
    assert (errors / expected.norm(dim=1)).median() < 0.1


@pytest.fixture(scope="module", params=["deepseek_v3", "qwen3_5_text"])
def toy(checkpoint, request):
    """A trained checkpoint, and what it recites."""
    steps = 90 if request.param.startswith("qwen") else 55
    return checkpoint(request.param, steps=steps, initializer_range=0.05), SCRIPTS[request.param]


@pytest.fixture(autouse=True)
def _as_many_drafts_as_were_trained(monkeypatch):
    monkeypatch.setattr("saltgate.engine.speculation.speculator.MOST_DRAFTS", 2)


def assert_drafts_well(llm, script, starts=(0, 30, 50), length=20):
    """Returns the completions of so long parts of the script."""
    completions = llm.generate([script[at : at + length] for at in starts], GREEDY)
    for at, one in zip(starts, completions, strict=True):
        assert one.choices[0].token_ids == script[at + length :][: GREEDY.max_tokens]
    drafted, accepted = counts(completions)
    assert accepted >= 0.9 * drafted >= 10 * len(starts)
    return completions


def test_a_trained_layers_drafts_are_accepted_also_after_a_cache_hit(toy):
    folder, script = toy
    llm = eager(LLM(folder, speculative="mtp", **NATIVE | {"kv_cache_tokens": 4096}))
    assert_drafts_well(llm, script, starts=(0, 30), length=36)
    assert all(one.reused_tokens for one in assert_drafts_well(llm, script, starts=(0, 30), length=36))


def test_and_in_chunks_and_after_preemption(toy):
    folder, script = toy
    settings = EXACT | {"kv_cache_tokens": 72, "block_size": 4, "max_num_batched_tokens": 12}
    llm = eager(LLM(folder, speculative="mtp", **settings))
    assert_drafts_well(llm, script)
    assert llm._core.scheduler.preemptions > 0


@pytest.mark.parametrize("toy", ["qwen3_5_text"], indirect=True)
def test_and_with_tensor_parallelism(toy):
    folder, script = toy
    llm = LLM(folder, speculative="mtp", tensor_parallel_size=2, **EXACT)
    assert_drafts_well(eager(llm), script)


def test_the_sampled_distribution_is_unchanged(checkpoint, monkeypatch):
    seeds, folder = iter(range(10**6)), checkpoint("glm4_moe", steps=4, initializer_range=0.05)
    monkeypatch.setattr("saltgate.engine.scheduler.sampling_plan.secrets.randbits", lambda _bits: next(seeds))
    llm = eager(LLM(folder, speculative="mtp", **EXACT))
    assert chi_squared_p(llm, LLM(folder, speculative="off", **EXACT)) > 0.01


def test_a_model_without_the_layer_is_refused_only_if_it_is_asked_for(tiny_model, copy):
    with pytest.raises(ModelError, match="has no layer for multi-token prediction"):
        LLM(tiny_model, speculative="mtp")
    with pytest.raises(ModelError, match="a draft_model is given, but speculative is mtp"):
        LLM(copy, speculative="mtp", draft_model=str(tiny_model))
    for lost in (f"{LAYER}enorm", f"{LAYER}eh_proj"):
        rewrite(copy, lambda tensors, lost=lost: {n: t for n, t in tensors.items() if not n.startswith(lost)})
        with pytest.raises(ModelError, match=f"has no tensor {lost}.weight"):
            LLM(copy, speculative="mtp", **NATIVE)
        assert "suffix speculation" in LLM(copy, **NATIVE)._core.info.description


def test_it_is_the_default_on_the_native_kernels_where_memory_is_to_spare(copy, monkeypatch):
    assert predicts(LLM(copy, **NATIVE))
    assert not predicts(LLM(copy, speculative="suffix", **NATIVE))
    assert not predicts(LLM(copy, **EXACT))
    without, with_it = (
        Fit.here(PlannedModel.of(EngineConfig(model=str(copy), speculative=kind, **NATIVE))).needs[0].parts
        for kind in (None, "mtp")
    )
    saved = load_file(copy / "model.safetensors").items()
    own = sum(one.numel() for name, one in saved if name.startswith(LAYER) and one.shape != (320, 64))
    assert with_it["the prediction layer"] >= 0.95 * own
    settings = NATIVE | {"kv_cache_tokens": 2048}
    cache_bytes = without["a KV cache of 256 tokens"] * 8
    monkeypatch.setattr("saltgate.engine.llm.check_fit", lambda *_: None)
    monkeypatch.setattr(machine, "free_memory", lambda: cache_bytes)  # once the weights are loaded
    assert not predicts(LLM(copy, **settings))


def test_the_default_never_shortens_the_context(checkpoint, monkeypatch):
    folder = checkpoint("deepseek_v3", max_position_embeddings=2**17)
    monkeypatch.setattr("saltgate.engine.llm.check_fit", lambda *_: None)
    monkeypatch.setattr(machine, "free_memory", lambda: 2**24)
    monkeypatch.setattr("saltgate.engine.loading.prediction._LEAST_CACHE_LEFT", 0)  # the model is so shallow
    settings = NATIVE | {"kv_cache_tokens": None}
    off, usual, asked = (LLM(folder, speculative=kind, **settings) for kind in ("off", None, "mtp"))
    assert asked._core.info.max_model_len < usual._core.info.max_model_len == off._core.info.max_model_len
    assert predicts(LLM(folder, max_model_len=1024, **settings))


def test_it_is_not_the_default_with_few_running_states(checkpoint):
    few = LLM(folder := checkpoint("qwen3_5_text"), **NATIVE)
    assert "with 8 running states" in few.description
    assert not predicts(few)
    assert predicts(LLM(folder, max_num_seqs=2, **NATIVE))


def test_a_layer_with_embeddings_of_its_own_is_refused_by_that_key(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3_5_text"), tmp_path / "model")
    edit_json(folder / "config.json", mtp_use_dedicated_embeddings=True)
    with pytest.raises(ModelError, match="mtp_use_dedicated_embeddings"):
        LLM(folder, speculative="mtp", **NATIVE)


def test_a_file_with_only_the_layer_is_fetched_only_if_it_is_used(copy, tmp_path, monkeypatch):
    tensors = load_file(copy / "model.safetensors")
    files = {name: "mtp.safetensors" if name.startswith(LAYER) else "model.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: one.clone() for name, one in tensors.items() if files[name] == file}, copy / file)
    (copy / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    with running_hub(tmp_path / "hub", monkeypatch) as hub:
        hub.commits[NEW] = files_in(copy)
        LLM("team/model", speculative="off", **NATIVE)
        stamp = locate_model("team/model").stamp()
        assert set(weights_asked_of(hub)) == {"model.safetensors"}
        hub.refused.add("mtp.safetensors")
        assert not predicts(LLM("team/model", **NATIVE))
        hub.refused.clear()
        assert predicts(LLM("team/model", speculative="mtp", **NATIVE))
        assert locate_model("team/model").stamp() == stamp  # so stored weights and pages stay valid
