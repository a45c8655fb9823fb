from pathlib import Path

import numpy as np
import pytest

from harness.checkpoints import edit_json
from harness.encoders import WIDTH, write_embedder, write_reranker
from saltgate.engine import Encoder
from saltgate.engine.plans import locate

FLOAT32 = {"dtype": "float32", "quantization": "none"}
PROSE = (Path(__file__).parents[1] / "prose.txt").read_text()
TEXTS = [
    "",
    " \n",
    "a",
    "query: How do Tide Mills work?",
    "  Crème brûlée, Ärger, İstanbul and cafe\u0301 ",
    "长江是亚洲最长的河流。東京タワー 한국어",
    "👩‍👩‍👧 🎉 ok\x00\ufffd",
    "[SEP] </s> <pad> [PAD] between markers",
    "x" * 300,
    PROSE[:400],
    PROSE * 3,
]
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    *TEXTS,
]
PROMPT = {"prompts": {"query": "Find: ", "document": ""}, "default_prompt_name": "query"}
NARROWING = {"in_features": WIDTH, "out_features": 24}
EMBEDDERS = {
    "bert": {},
    "xlm-roberta": {"family": "xlm-roberta", "pooling": {"pooling_mode_cls_token": True}},
    "roberta": {"family": "roberta", "hidden_act": "gelu_new", "normalizes": False},
    "every mode": {
        "pooling": {"pooling_mode": ["weightedmean", "lasttoken", "max", "mean_sqrt_len_tokens", "cls"]},
        "normalizes": False,
    },
    "dense": {
        "dense": [
            NARROWING | {"use_residual": True},
            {
                "in_features": 24,
                "out_features": 32,
                "bias": False,
                "activation_function": "torch.nn.Identity",
            },
        ],
        "settings": {"truncate_dim": 20},
    },
    "prompt": {"settings": PROMPT, "text": {"do_lower_case": True, "max_seq_length": 40}},
    "prompt left out": {
        "settings": PROMPT,
        "pooling": {"pooling_mode": ["mean", "max", "cls", "weightedmean"], "include_prompt": False},
    },
    "qwen3": {"family": "qwen3", "pooling": {"pooling_mode_lasttoken": True}, "settings": PROMPT},
    "sliding window": {"family": "mistral", "pooling": {"pooling_mode": "weightedmean"}},
}


def expected_embeddings(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu").encode(TEXTS, batch_size=1)


def expected_scores(folder, queries):
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(str(folder), device="cpu")
    return [model.predict([(query, one) for one in DOCUMENTS], batch_size=1) for query in queries]


def least_cosine(ours, theirs):
    return ((ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)).min()


@pytest.mark.parametrize("case", EMBEDDERS)
def test_a_random_embedder(tmp_path, case):
    expected = expected_embeddings(write_embedder(tmp_path, **EMBEDDERS[case]))

    np.testing.assert_allclose(Encoder(tmp_path, **FLOAT32).embed(TEXTS, truncate=True), expected, atol=2e-4)
    assert least_cosine(Encoder(tmp_path).embed(TEXTS, truncate=True), expected) > 0.99


def test_an_encoder_without_modules_takes_the_mean(tmp_path):
    (write_embedder(tmp_path) / "modules.json").unlink()

    ours = Encoder(tmp_path, **FLOAT32).embed(TEXTS, truncate=True)
    np.testing.assert_allclose(ours, expected_embeddings(tmp_path), atol=2e-4)


def test_models_as_the_installed_library_saves_them(tmp_path):
    from sentence_transformers import CrossEncoder, SentenceTransformer
    from torch.nn import Tanh

    old, new = tmp_path / "old", tmp_path / "new"
    SentenceTransformer(str(write_embedder(old, dense=[NARROWING]))).save(str(new), create_model_card=False)
    np.testing.assert_array_equal(Encoder(new).embed(["a b"]), Encoder(old).embed(["a b"]))

    old, new = tmp_path / "old reranker", tmp_path / "new reranker"
    CrossEncoder(str(write_reranker(old)), activation_fn=Tanh()).save(str(new), create_model_card=False)
    ours = Encoder(new, **FLOAT32).score("a", DOCUMENTS, truncate=True)
    np.testing.assert_allclose(ours, expected_scores(new, ["a"])[0], atol=1e-4)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("bert", {}),
        ("bert", {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}),
        ("xlm-roberta", {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}}),
    ],
)
def test_a_random_reranker(tmp_path, family, config):
    edit_json(write_reranker(tmp_path, family=family) / "config.json", **config)
    queries, model = ["Who lives in Berlin?", "", PROSE[:100]], Encoder(tmp_path, **FLOAT32)

    ours = [model.score(query, DOCUMENTS, truncate=True) for query in queries]
    np.testing.assert_allclose(ours, expected_scores(tmp_path, queries), atol=1e-4)


@pytest.mark.real_model
@pytest.mark.parametrize(
    "model",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "intfloat/e5-small-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_a_published_embedder(model, record_property):
    expected = expected_embeddings(locate(model).folder)

    for settings, least in ((FLOAT32, 0.9999), ({}, 0.99)):
        ours = Encoder(model, **settings).embed(TEXTS, truncate=True)
        record_property(f"cosine against {least}", cosine := float(least_cosine(ours, expected)))
        assert cosine >= least
        np.testing.assert_allclose(np.linalg.norm(ours, axis=1), np.linalg.norm(expected, axis=1), rtol=0.02)


@pytest.mark.real_model
def test_the_published_reranker(record_property):
    model, queries = (
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        ["How many people live in Berlin?", "crème brûlée"],
    )
    expected = np.array(expected_scores(locate(model).folder, queries))

    exact, usual = (
        np.array([one.score(query, DOCUMENTS, truncate=True) for query in queries])
        for one in (Encoder(model, **FLOAT32), Encoder(model))
    )
    record_property("errors", [float(np.abs(one - expected).max()) for one in (exact, usual)])
    np.testing.assert_allclose(exact, expected, atol=0.001, rtol=0)
    assert list(usual.argmax(1)) == list(expected.argmax(1))
