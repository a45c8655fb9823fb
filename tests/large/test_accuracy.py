"""SmolLM3 and Granite against `transformers`. Only one model is in memory at a time."""

import gc
from typing import NamedTuple

import pytest

from harness.checkpoints import GRANITE, SMOL_3B
from saltgate.engine import LLM
from tests.support.oracle import GREEDY, Oracle, mean_kl, tokens_of


class Expected(NamedTuple):
    model: str
    prompts: list
    replies: list
    scored_texts: dict


@pytest.fixture(scope="module", params=[GRANITE, SMOL_3B])
def expected(request):
    oracle = Oracle(request.param)
    prompts, replies = oracle.greedy_replies()
    of_replies = [
        oracle.scored(one + reply[:-1], len(reply)) for one, reply in zip(prompts, replies, strict=True)
    ]
    return Expected(request.param, prompts, replies, oracle.scored_texts() | {"replies": of_replies})


def load(expected, **settings):
    gc.collect()
    return LLM(expected.model, kv_cache_tokens=8192, **settings)


def test_greedy_tokens_alone_in_one_batch_and_from_the_cache(expected):
    _, prompts, replies, _ = expected
    llm = load(expected, dtype="float32", quantization="none")
    alone = [llm.generate([prompt], GREEDY, salt=str(prompt))[0] for prompt in prompts]
    assert tokens_of(alone) == replies
    assert [one.reused_tokens for one in alone] == [0] * 20
    assert tokens_of(llm.generate(prompts, GREEDY)) == replies
    cached = llm.generate(prompts, GREEDY)
    assert tokens_of(cached) == replies
    assert [one.reused_tokens for one in cached] == [(len(one) - 1) // 16 * 16 for one in prompts]


@pytest.mark.parametrize("kind", ["replies", "prose", "code", "chat"])
def test_the_defaults_stay_within_a_mean_kl_of_one_hundredth(expected, kind, request):
    if expected.model == GRANITE and kind in ("replies", "chat"):
        reason = "Granite misses this target, as rounding changes its experts: see docs/performance.md"
        request.applymarker(pytest.mark.xfail(reason=reason))
    kl = mean_kl(load(expected), expected.scored_texts[kind])
    print(f"{expected.model}, {kind}: mean KL {kl:.4f}")
    assert kl <= 0.01


@pytest.mark.parametrize(("quantization", "most"), [("fp8", 0.02), ("int4", 0.15)])
def test_the_other_formats_of_weights(expected, quantization, most):
    kl = mean_kl(load(expected, quantization=quantization), expected.scored_texts["prose"])
    print(f"{expected.model}, {quantization}: mean KL {kl:.4f}")
    assert kl <= most
