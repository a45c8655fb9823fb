import json
import random
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from harness.checkpoints import edit_json
from harness.encoders import MAX_LENGTH, WIDTH, write_embedder
from saltgate.engine import LLM, Encoder, InvalidRequestError, ModelError
from saltgate.engine.plans import locate
from tests.support.pooling import encode, rows_of


def modules(*names):
    paths = {"Transformer": "", "Pooling": "1_Pooling"}
    return [{"type": f"sentence_transformers.models.{one}", "path": paths.get(one, one)} for one in names]


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "qwen3"])
def test_an_embedding_does_not_depend_on_the_rest_of_its_step(tmp_path, family):
    chance, model = random.Random(0), Encoder(write_embedder(tmp_path, family=family))
    inputs = [chance.choices(range(100), k=length) for length in (1, 15, 16, 17, 128, 3, 64, 65, 33) * 3]

    alone = np.concatenate([model.embed([one]) for one in inputs])
    np.testing.assert_array_equal(model.embed(inputs), alone)
    np.testing.assert_array_equal(model.embed(inputs[::-1])[::-1], alone)


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_an_embedding_does_not_depend_on_what_runs_between_its_layers(tmp_path, family):
    folder, chance = write_embedder(tmp_path, family=family), random.Random(0)
    long, short = chance.choices(range(100), k=100), [[number] * 16 for number in range(20)]
    core, events = Encoder(folder, max_num_batched_tokens=16)._core, []
    core.add(encode("long", [long]))
    core.add(encode("short", short))
    while step := core.step():  # until the long one is paused
        events += step
    events += (step := core.step())
    assert {one.request_id for one in step} == {"short"}
    while core.request_count:
        events += core.step()
    np.testing.assert_array_equal(
        rows_of(events, "long") + rows_of(events, "short"), Encoder(folder).embed([long, *short])
    )


@pytest.mark.parametrize("settings", [{"quantization": "fp8"}, {"quantization": "none", "dtype": "bfloat16"}])
def test_other_formats_agree_with_the_reference_kernels(embedder, settings):
    texts = ["A short one", "and another, which is rather longer than that"]
    exact = Encoder(embedder, quantization="none", kernels="reference").embed(texts)
    assert (Encoder(embedder, **settings).embed(texts) * exact).sum(1).min() > 0.99


@pytest.mark.parametrize("normalizes", [True, False])
def test_dimensions_cut_before_any_normalization(tmp_path, normalizes):
    model = Encoder(write_embedder(tmp_path, normalizes=normalizes))
    first = model.embed(["ab", "c"])[:, :10]
    expected = first / np.linalg.norm(first, axis=1, keepdims=True) if normalizes else first
    np.testing.assert_allclose(model.embed(["ab", "c"], dimensions=10), expected, rtol=1e-6)
    assert model.embed([]).shape == (0, WIDTH)


def test_the_first_checkpoints_names_are_read(embedder, tmp_path):
    file = shutil.copytree(embedder, tmp_path / "old") / "model.safetensors"
    old = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor.clone()
        for name, tensor in load_file(file).items()
    }
    save_file(old, file)
    np.testing.assert_array_equal(Encoder(file.parent).embed(["a"]), Encoder(embedder).embed(["a"]))


def test_the_wrong_class_or_method_names_the_right_one(embedder, reranker, tiny_model):
    with pytest.raises(ModelError, match="open it with LLM"):
        Encoder(tiny_model)
    with pytest.raises(ModelError, match="is a model for embedding"):
        LLM(embedder)
    with pytest.raises(InvalidRequestError, match=r"call score\(\)"):
        Encoder(reranker).embed(["a"])
    with pytest.raises(TypeError, match="list of texts"):
        Encoder(embedder).embed("a")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"block_size": 16}, "block_size does not apply to a model for embedding"),
        ({"tensor_parallel_size": 2}, "tensor_parallel_size does not apply"),
        ({"quantization": "int4"}, "writes none"),
        ({"max_model_len": MAX_LENGTH + 1}, "takes only 128 tokens"),
        ({"max_model_len": 2}, "special tokens alone"),
    ],
)
def test_a_setting_that_does_not_apply_is_refused(embedder, settings, words):
    with pytest.raises(ModelError, match=words):
        Encoder(embedder, **settings)


@pytest.mark.parametrize(
    ("model", "file", "change", "words"),
    [
        ("embedder", "config.json", {"model_type": "mpnet"}, "model_type is 'mpnet'"),
        ("embedder", "config.json", {"position_embedding_type": "alibi"}, "'alibi'"),
        ("embedder", "config.json", {"hidden_act": "relu"}, "'relu'"),
        ("embedder", "config.json", {"auto_map": {"AutoModel": "own.Model"}}, "never run"),
        ("embedder", "config.json", {"model_type": "qwen3", "is_causal": False}, "bidirectional"),
        ("embedder", "1_Pooling/config.json", {"pooling_mode": "median"}, "'median'"),
        ("embedder", "config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("embedder", "sentence_bert_config.json", {"modality_config": {"message": {}}}, "'message'"),
        ("embedder", "modules.json", modules("StaticEmbedding"), "begins with StaticEmbedding"),
        ("embedder", "modules.json", modules("Transformer"), "nothing follows"),
        ("embedder", "modules.json", modules("Transformer", "Pooling", "Router"), "a Router module"),
        ("embedder", "modules.json", modules("Transformer", "Pooling", "Dense"), "no Dense/config.json"),
        ("embedder", "modules.json", modules("Transformer", "../other"), "outside the checkpoint"),
        ("embedder", "modules.json", [3], "cannot read"),
        ("reranker", "config.json", {"id2label": {"0": "no", "1": "yes"}}, "2 labels"),
        ("reranker", "config.json", {"model_type": "qwen3"}, "reranking takes bert"),
        ("reranker", "config.json", {"architectures": ["BertForQuestionAnswering"]}, "neither embeds"),
        ("reranker", "config.json", {"sbert_ce_default_activation_function": "own.Tanh"}, "'own.Tanh'"),
    ],
)
def test_anything_else_is_refused_by_name_without_its_weights(request, tmp_path, model, file, change, words):
    without_weights = shutil.ignore_patterns("*.safetensors")
    folder = shutil.copytree(request.getfixturevalue(model), tmp_path / "copy", ignore=without_weights)
    if isinstance(change, dict):
        edit_json(folder / file, **change)
    else:
        (folder / file).write_text(json.dumps(change))
    with pytest.raises(ModelError, match=words):
        locate(str(folder))
