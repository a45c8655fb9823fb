"""SmolLM2 against `transformers`, which is the oracle. `tests/large` has the slower ways to a reply."""

import pytest
import torch

from harness.checkpoints import SMOL_135M, SMOL_360M
from saltgate.engine import LLM
from tests.support.oracle import GREEDY, Oracle, mean_kl, tokens_of
from tests.support.sweeps import sized

pytestmark = pytest.mark.real_model

THREADS = torch.get_num_threads()


@pytest.fixture(scope="module")
def greedy_replies():
    return Oracle(SMOL_135M).greedy_replies(sized(slice(2, None, 3), thorough=slice(None)))


def load(**settings):
    return LLM(SMOL_135M, dtype="float32", quantization="none", threads=THREADS, **settings)


def test_greedy_tokens_in_one_batch_and_then_from_the_cache(greedy_replies):
    prompts, replies = greedy_replies
    llm = load(max_num_batched_tokens=4096)
    assert tokens_of(llm.generate(prompts, GREEDY)) == replies
    cached = llm.generate(prompts, GREEDY)
    assert tokens_of(cached) == replies
    assert [completion.reused_tokens for completion in cached] == [
        (len(one) - 1) // 16 * 16 for one in prompts
    ]


def test_greedy_tokens_in_chunks(greedy_replies):
    prompts, replies = greedy_replies
    assert tokens_of(load(max_num_batched_tokens=23).generate(prompts, GREEDY)) == replies


def test_int8_stays_within_a_mean_kl_of_one_hundredth():
    scored_texts = Oracle(SMOL_360M).scored_texts(sized(160, thorough=None))
    llm = LLM(SMOL_360M, quantization="int8", threads=THREADS)
    for kind, scored in scored_texts.items():
        assert mean_kl(llm, scored) <= 0.01, kind
