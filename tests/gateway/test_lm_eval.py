"""lm-eval scores SmolLM2 through `/v1/completions` as it does with `transformers`."""

import pytest

from harness.checkpoints import SMOL_135M
from saltgate.engine.checkpoints.checkpoint import Checkpoint
from tests.support.server import MODEL, serve_tiny

pytestmark = pytest.mark.real_model

CONTEXT = 48  # so that the longer passage takes several windows
CHAT = "<|im_start|>user\nWhat is 2 + 2?<|im_end|>\n<|im_start|>assistant\n2 + 2"
QUESTIONS = [
    {"text": "The capital of France is", "choices": [" Paris", " Rome", " a kind of cheese"], "answer": 0},
    {"text": "Table salt is sodium", "choices": [" sulfate", " chloride"], "answer": 1},
    {"text": "Seven times eight is", "choices": [" 54", " 56", " 78"], "answer": 1},
    {"text": "海水是", "choices": ["咸的 🧂", "甜的"], "answer": 0},
    {
        "text": CHAT,
        "choices": [" = 4.", " = 5."],
        "answer": 0,
    },  # the end token follows, and must have logprobs
]
PASSAGES = [
    {"text": "Salt is won from the sea."},
    {
        "text": "The carts left the pans at dawn, each with forty sacks under a tarred sheet. At the bridge "
        "a clerk counted them, took one in twenty for the duke, and wrote the rest in his book. By noon "
        "the road had climbed out of the marsh, and the drivers could see the town's towers."
    },
]
TASKS = {
    "choice": (
        QUESTIONS,
        {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
    ),
    "rolling": (PASSAGES, {"output_type": "loglikelihood_rolling", "doc_to_target": "text"}),
    "generate": (
        [{"text": "The capital of Italy is", "answer": " Rome"}, {"text": "1, 2, 3,", "answer": " 4"}],
        {
            "output_type": "generate_until",
            "doc_to_target": "answer",
            "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 6, "do_sample": False},
        },
    ),
}


def evaluate(kind, **arguments):
    import datasets
    import lm_eval
    from lm_eval.tasks import TaskManager

    tasks = [
        {
            "task": name,
            "custom_dataset": lambda rows=rows, **_: {"test": datasets.Dataset.from_list(rows)},
            "test_split": "test",
            "doc_to_text": "text",
            "target_delimiter": "",
            **settings,
        }
        for name, (rows, settings) in TASKS.items()
    ]
    manager = TaskManager(include_defaults=False)
    return lm_eval.simple_evaluate(
        kind, arguments, tasks, batch_size=4, task_manager=manager, bootstrap_iters=0
    )


def scores(result, task):
    return {name: value for name, value in result["results"][task].items() if isinstance(value, float)}


def responses(result, task):
    return [one for sample in result["samples"][task] for one in sample["filtered_resps"]]


def test_scores_and_each_sample_are_those_of_transformers(tmp_path, monkeypatch):
    folder = str(Checkpoint.locate(SMOL_135M).folder)
    exact = "--device", "cpu", "--quantization", "none", "--dtype", "float32", "--kv-cache-tokens", 2048
    with serve_tiny(tmp_path, SMOL_135M, *exact) as server:
        tenant = server.new_tenant()
        monkeypatch.setenv("OPENAI_API_KEY", tenant.secret)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        address = {"model": MODEL, "base_url": f"{server.url}/v1/completions", "max_retries": 1}
        # Over an API it keeps one token of `max_length` for the reply, and in a window one more.
        served = evaluate("local-completions", **address, tokenizer=folder, max_length=CONTEXT + 2)
        assert (
            tenant.complete(prompt=f"{CHAT} = 4.", max_tokens=1, temperature=0).json()["choices"][0][
                "finish_reason"
            ]
            == "stop"
        )
    expected = evaluate("hf", pretrained=folder, dtype="float32", device="cpu", max_length=CONTEXT)

    for task in TASKS:
        assert scores(served, task) == pytest.approx(scores(expected, task), rel=1e-4) != {}
    (likelihoods, greedy), (wanted, wanted_greedy) = (
        zip(*responses(one, "choice"), strict=True) for one in (served, expected)
    )
    assert (likelihoods, greedy) == (pytest.approx(wanted, abs=1e-3), wanted_greedy)
    assert set(greedy) == {True, False}
    assert responses(served, "rolling") == pytest.approx(responses(expected, "rolling"), abs=1e-3)
    assert responses(served, "generate") == responses(expected, "generate")
