"""Engines with a draft head, and a head's logits for one sequence by itself."""

import torch

from saltgate.engine import LLM
from saltgate.engine.runtime.spans import TokenSpan

EXACT = {"device": "cpu", "dtype": "float32", "quantization": "none", "threads": 1, "kv_cache_tokens": 512}


def with_head(model, head, **settings):
    """It drafts as on hardware where drafts are nearly free, and without lookup."""
    llm = LLM(model, draft_model=str(head), **EXACT | settings)
    speculator = llm._core._speculator
    speculator._free_rows = speculator.drafter._free_rows = 64
    speculator.drafter.cost /= 500
    speculator.lookup = None
    return llm


def runner_of(llm):
    return llm._core._speculator.drafter._runner


@torch.inference_mode()
def draft_logits(runner, tokens, features, drafts=()):
    """The logits after `tokens`, and after each of the `drafts`. It overwrites the runner's cache."""
    span = TokenSpan(tokens, list(range(31, -1, -1)), 0, len(tokens) - 1, drafts=drafts)
    final = torch.zeros(len(features), features.shape[1] // 3)
    runner.keep([span], torch.cat([final, features], dim=1))
    logits = []
    for _ in range(1 + len(drafts)):
        logits.append(runner.predict([span], runner.read([span]))[0])
        span = span._replace(start=span.stop, stop=span.stop + 1)
    return torch.stack(logits)
