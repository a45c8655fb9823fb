"""Granite with a quarter of its experts resident."""

import psutil

from harness.checkpoints import GRANITE
from saltgate.engine import LLM, SamplingParams
from tests.support.offloading import offloadable_gib, offloader_of

SETTINGS = {"device": "cpu", "kv_cache_tokens": 1024}
GREEDY = SamplingParams(max_tokens=48, temperature=0, ignore_eos=True, logprobs=5)
PROMPTS = ["The salt trade of the Sahara", "def binary_search(items, wanted):", "Il était une fois"]


def replies(llm):
    alone = [llm.generate([prompt], GREEDY)[0] for prompt in PROMPTS]
    return [one.choices[0].logprobs for one in alone + llm.generate(PROMPTS, GREEDY, salt="together")]


def test_the_tokens_and_logprobs_are_those_with_all_resident(tmp_path):
    expected = replies(LLM(GRANITE, **SETTINGS))
    experts = offloadable_gib(GRANITE, **SETTINGS)["experts"]
    llm = LLM(GRANITE, cpu_offload_gb=0.75 * experts, weights_dir=str(tmp_path), **SETTINGS)
    assert "(192 of 768 experts resident)" in llm.description
    assert replies(llm) == expected
    assert offloader_of(llm).placed.swaps > 50
    [mapping] = (one for one in psutil.Process().memory_maps() if one.path.startswith(str(tmp_path)))
    assert mapping.anonymous == experts / 4 * 2**30
