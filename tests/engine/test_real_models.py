"""SmolLM2 against `transformers`, which is the oracle."""

import pytest
import torch

from harness.checkpoints import SMOL_135M, SMOL_360M
from saltgate.engine import LLM
from tests.support.oracle import GREEDY, REPLY_LENGTH, Oracle, mean_kl, tokens_of

pytestmark = pytest.mark.real_model

THREADS = torch.get_num_threads()


@pytest.fixture(scope="module")
def greedy_replies():
    return Oracle(SMOL_135M).greedy_replies()


def load(**settings):
    return LLM(SMOL_135M, dtype="float32", quantization="none", threads=THREADS, **settings)


def test_greedy_tokens_alone(greedy_replies):
    prompts, replies = greedy_replies
    llm = load(max_num_batched_tokens=4096)
    alone = [llm.generate([prompt], GREEDY, salt=str(prompt))[0] for prompt in prompts]
    assert tokens_of(alone) == replies
    assert [completion.reused_tokens for completion in alone] == [0] * 20


def test_greedy_tokens_in_one_batch_and_then_from_the_cache(greedy_replies):
    prompts, replies = greedy_replies
    llm = load(max_num_batched_tokens=4096)
    assert tokens_of(llm.generate(prompts, GREEDY)) == replies
    cached = llm.generate(prompts, GREEDY)
    assert tokens_of(cached) == replies
    assert [completion.reused_tokens for completion in cached] == [
        (len(one) - 1) // 16 * 16 for one in prompts
    ]


@pytest.mark.parametrize("kernels", ["reference", "auto"])
def test_greedy_tokens_in_chunks(greedy_replies, kernels):
    prompts, replies = greedy_replies
    assert tokens_of(load(kernels=kernels, max_num_batched_tokens=23).generate(prompts, GREEDY)) == replies


def test_greedy_tokens_under_preemption(greedy_replies):
    prompts, replies = greedy_replies
    llm = load(kv_cache_tokens=max(map(len, prompts)) + REPLY_LENGTH + 16)
    assert tokens_of(llm.generate(prompts, GREEDY)) == replies
    assert llm._core.scheduler.preemptions >= 3


def test_int8_stays_within_a_mean_kl_of_one_hundredth():
    scored_texts = Oracle(SMOL_360M).scored_texts()
    llm = LLM(SMOL_360M, quantization="int8", threads=THREADS)
    for kind, scored in scored_texts.items():
        assert mean_kl(llm, scored) <= 0.01, kind
