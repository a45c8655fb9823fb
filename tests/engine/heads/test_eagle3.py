"""Published EAGLE-3 heads: their logits, their formats, and those that are refused."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from harness.checkpoints import edit_json, write_checkpoint
from harness.heads import DRAFT_STEPS, HEAD_VARIANTS, sample_for_head, write_head
from saltgate.engine import LLM, ModelError, SamplingParams
from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.config import EngineConfig
from saltgate.engine.fit.check import Fit
from saltgate.engine.fit.model import PlannedModel
from saltgate.engine.models.families import read_plan
from saltgate.engine.models.heads.eagle3_plan import read_eagle3_plan
from tests.engine.heads.record_logits import LOGITS
from tests.support.heads import EXACT, draft_logits, runner_of, with_head
from tests.support.hub import NEW, files_in, running_hub, weights_asked_of

TOKENS, FEATURES = sample_for_head()


def sample_logits(llm):
    """Laid out as the recorded ones are."""
    rows = [
        draft_logits(runner_of(llm), TOKENS[:end], FEATURES, TOKENS[end : end + DRAFT_STEPS - 1])
        for end in range(2, len(TOKENS) - DRAFT_STEPS + 2)
    ]
    return torch.stack(rows, dim=1)


@pytest.mark.parametrize(
    ("variant", "is_original"), [*((name, False) for name in HEAD_VARIANTS), ("plain", True)]
)
def test_the_logits_of_each_draft_step_are_those_of_speculators(tiny_model, tmp_path, variant, is_original):
    llm = with_head(tiny_model, write_head(tmp_path, is_original=is_original, **HEAD_VARIANTS[variant]))
    assert "EAGLE-3 speculation with" in llm.description
    torch.testing.assert_close(sample_logits(llm), load_file(LOGITS)[variant], atol=1e-4, rtol=0)


@pytest.mark.parametrize("variant", HEAD_VARIANTS)
def test_a_quantized_head_is_close_and_its_steps_are_replayed(tiny_model, tmp_path, variant):
    llm = with_head(tiny_model, write_head(tmp_path, **HEAD_VARIANTS[variant]), quantization="int8")
    assert 1e-3 < (sample_logits(llm) - load_file(LOGITS)[variant]).abs().mean() < 0.05
    assert (1, 1) in runner_of(llm)._graphs._by_size


def test_a_head_without_embeddings_and_logits_has_the_models(tiny_model, tmp_path):
    own, file = load_file(tiny_model / "model.safetensors"), write_head(tmp_path / "a") / "model.safetensors"
    tensors = load_file(file) | {"embed_tokens.weight": own["model.embed_tokens.weight"]}
    logits = own.get("lm_head.weight", own["model.embed_tokens.weight"])
    save_file(tensors | {"lm_head.weight": logits[tensors["t2d"]]}, file)
    lacking = write_head(tmp_path / "b", without=("embed_tokens", "lm_head"))
    whole, shared = (with_head(tiny_model, one) for one in (file.parent, lacking))
    torch.testing.assert_close(sample_logits(whole), sample_logits(shared), atol=1e-4, rtol=0)
    assert runner_of(whole).head._embedding is whole._core._runner.model.embedding


def test_a_head_may_be_narrower_than_the_model_and_know_its_padding(tiny_model, tmp_path):
    write_head(tmp_path, token_ids=[97, 300, 301], layer={"hidden_size": 32}, target_hidden_size=64)
    sampling = SamplingParams(max_tokens=20, logit_bias={97: 100})
    [completion] = with_head(tiny_model, tmp_path).generate(["salt"], sampling)
    assert completion.accepted_tokens == completion.drafted_tokens > 10


@pytest.mark.parametrize(
    ("given", "layers"),
    [
        ({"eagle_aux_hidden_state_layer_ids": [12, 1, 5]}, (1, 5, 12)),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 4, 9]}}, (1, 5, 10)),
        ({}, (2, 6, 9)),
    ],
)
def test_the_layers_that_a_head_reads(tiny_model, tmp_path, given, layers):
    write_head(tmp_path, is_original=True, **{"eagle_aux_hidden_state_layer_ids": None} | given)
    (deep := tmp_path / "deep").mkdir()
    (deep / "config.json").write_bytes((tiny_model / "config.json").read_bytes())
    edit_json(deep / "config.json", num_hidden_layers=12)
    assert read_eagle3_plan(Checkpoint(tmp_path)).feature_layers(read_plan(Checkpoint(deep))) == layers


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with running_hub(tmp_path / "cache", monkeypatch) as hub:
        yield hub


def verifier(**named):
    return {"speculators_config": {"verifier": named}}


def test_a_head_is_downloaded_once(tiny_model, hub, tmp_path):
    named = verifier(name_or_path="team/verifier", architectures=["LlamaForCausalLM"])
    hub.commits[NEW] = files_in(write_head(tmp_path / "head", **named))
    for is_first in (True, False):
        hub.asked.clear()
        assert "EAGLE-3" in LLM(tiny_model, draft_model="team/model", **EXACT).description
        assert bool(hub.asked) == is_first


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"layer": {"hidden_size": 32}}, "another model.*states of size 32, and the model's are 64"),
        ({"layer": {"vocab_size": 400}}, "another model.*vocabulary of 400, and the model's is 320"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2, 7]}, "reads layers 1, 2, 7, and the model has 2"),
        (verifier(name_or_path="a/b", architectures=["Qwen3ForCausalLM"]), r"names a/b\): it is for a Qwen3"),
        ({"layer": {"model_type": "gemma2"}}, "not that of a supported EAGLE-3 head.*model_type"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state"),
        ({"speculators_model_type": "dflash", "is_original": True}, "dflash"),
    ],
)
def test_a_head_that_does_not_suit_is_refused_before_its_download(tiny_model, hub, tmp_path, config, reason):
    hub.commits[NEW] = files_in(write_head(tmp_path / "head", **config))
    with pytest.raises(ModelError, match=reason):
        LLM(tiny_model, draft_model="team/model")
    assert weights_asked_of(hub) == []


def test_a_verifier_that_is_called_llama_may_be_any(tmp_path):
    model = write_checkpoint(tmp_path / "model", family="qwen3")
    named = verifier(name_or_path="runs/7/verifier", architectures=["LlamaForCausalLM"])
    assert "EAGLE-3" in with_head(model, write_head(tmp_path / "head", **named)).description


@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_moe"])
def test_an_original_heads_layer_is_that_of_its_architecture(tmp_path, model_type):
    expected = read_eagle3_plan(Checkpoint(write_head(tmp_path, is_original=True)))
    edit_json(tmp_path / "config.json", model_type=model_type, architectures=["LlamaForCausalLMEagle3"])
    assert read_eagle3_plan(Checkpoint(tmp_path)) == expected


def test_a_head_for_a_deeper_model_on_this_machine_is_refused(tiny_model, tmp_path):
    deeper = write_checkpoint(tmp_path / "deeper", num_hidden_layers=3)
    head = write_head(tmp_path / "head", **verifier(name_or_path=str(deeper)))
    with pytest.raises(ModelError, match="that has 3 layers, and the model has 2"):
        LLM(tiny_model, draft_model=str(head))


def test_settings_and_files_that_are_refused(tiny_model, tmp_path):
    head = str(write_head(tmp_path))
    for settings, reason in [
        ({"speculative": "eagle3"}, "no draft_model"),
        ({"speculative": "eagle3", "draft_model": str(tiny_model)}, "is a whole model"),
        ({"speculative": "draft", "draft_model": head}, "is a draft head"),
    ]:
        with pytest.raises(ModelError, match=reason):
            LLM(tiny_model, **settings)
    tensors = load_file(file := tmp_path / "model.safetensors")
    save_file(tensors | {"d2t": tensors["d2t"] + 100}, file)
    with pytest.raises(ModelError, match="d2t leads outside"):
        LLM(tiny_model, draft_model=head, **EXACT)
    file.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelError, match="no safetensors weights"):
        LLM(tiny_model, draft_model=head, **EXACT)


def test_the_fit_counts_a_heads_weights_and_cache(tiny_model, tmp_path):
    def parts(**settings):
        config = EngineConfig(model=str(tiny_model), **EXACT, **settings)
        return Fit.here(PlannedModel.of(config)).needs[0].parts

    plain, helped = parts(), parts(draft_model=str(write_head(tmp_path)))
    matrices = [one for one in load_file(tmp_path / "model.safetensors").values() if one.dim() == 2]
    assert helped["the draft head"] == sum(one.nbytes for one in matrices)
    cache = "a KV cache of 512 tokens"
    assert helped[cache] - plain[cache] == 512 * (64 + 2 * 2 * 16) * 4
