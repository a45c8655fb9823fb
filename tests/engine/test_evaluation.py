import json
import math
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from saltgate.engine import LLM
from tests.support.engines import all_logits

TEXT = "Salt is a mineral.\nThe caf\u00e9 has plenty.\n" * 8


def figures(run, model, content, options):
    Path("text.txt").write_bytes(content)
    result = run(f"eval text.txt --model {model} --device cpu --threads 1 --json {options}")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def test_the_figures_are_those_that_transformers_gives(tiny_model, run):
    tokens = AutoTokenizer.from_pretrained(tiny_model).encode(TEXT)
    with torch.no_grad():
        ids = torch.tensor([tokens])
        full = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)(ids, labels=ids)
    exact = full.logits[0, :-1].log_softmax(-1)
    served = all_logits(LLM(tiny_model, device="cpu", threads=1), tokens[:-1]).log_softmax(-1)
    result = figures(run, tiny_model, TEXT.replace("\n", "\r\n").encode("utf-16"), "")
    assert (result["tokens"], "int8 weights" in result["served"]) == (len(tokens) - 1, True)
    assert result["full_perplexity"] == pytest.approx(math.exp(full.loss), rel=1e-4)
    loss = torch.nn.functional.nll_loss(served, ids[0, 1:])
    assert result["perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)
    kl = torch.nn.functional.kl_div(served, exact, log_target=True, reduction="batchmean")
    assert result["mean_kl"] == pytest.approx(kl.item(), rel=1e-2)
    assert result["top_1_agreement"] == pytest.approx((exact.argmax(-1) == served.argmax(-1)).float().mean())


def test_the_full_model_agrees_with_itself_in_every_window(tiny_model, run):
    result = figures(run, tiny_model, TEXT.encode(), "--quantization none --context 33 --max-tokens 100")
    assert (result["mean_kl"], result["top_1_agreement"]) == (0, 1)
    assert result["tokens"] in (100, 96)  # with BOS before each window, or without


@pytest.mark.parametrize(
    ("content", "cause"), [(b"", "too short"), (b"caf\xe9 salt", "UTF-8"), (b"%PDF\0\1", "not text")]
)
def test_a_file_that_is_no_text_is_refused(tiny_model, run, content, cause):
    Path("text.txt").write_bytes(content)
    assert cause in run(f"eval text.txt --model {tiny_model}").stderr
