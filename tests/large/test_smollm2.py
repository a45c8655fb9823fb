"""The ways to SmolLM2's replies that take too long for CI, which has them on tiny models."""

import pytest

from harness.checkpoints import SMOL_135M
from tests.engine.test_real_models import load
from tests.support.oracle import GREEDY, REPLY_LENGTH, Oracle, tokens_of


@pytest.fixture(scope="module")
def greedy_replies():
    return Oracle(SMOL_135M).greedy_replies()


def test_greedy_tokens_alone(greedy_replies):
    prompts, replies = greedy_replies
    llm = load(max_num_batched_tokens=4096)
    alone = [llm.generate([prompt], GREEDY, salt=str(prompt))[0] for prompt in prompts]
    assert tokens_of(alone) == replies
    assert [completion.reused_tokens for completion in alone] == [0] * 20


def test_greedy_tokens_in_chunks_on_the_reference_kernels(greedy_replies):
    prompts, replies = greedy_replies
    assert (
        tokens_of(load(kernels="reference", max_num_batched_tokens=23).generate(prompts, GREEDY)) == replies
    )


def test_greedy_tokens_under_preemption(greedy_replies):
    prompts, replies = greedy_replies
    llm = load(kv_cache_tokens=max(map(len, prompts)) + REPLY_LENGTH + 16)
    assert tokens_of(llm.generate(prompts, GREEDY)) == replies
    assert llm._core.scheduler.preemptions >= 3
