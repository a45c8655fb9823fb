"""A prompt's logprobs come once and whole, whichever replicas compute it."""

import asyncio

import pytest

from saltgate.engine import SamplingParams
from saltgate.engine.messages import Allowance
from saltgate.gateway.backends.control import JobControl
from saltgate.gateway.backends.interface import Job, JobOutput
from saltgate.gateway.inference.reply import whole_choices
from tests.support.cluster import eventually
from tests.support.engines import KINDS
from tests.support.scoring import logprob_of, score_prompts
from tests.support.scripted_pool import PROMPT

LOGPROBS = [None, *(logprob_of(PROMPT, index) for index in range(1, len(PROMPT)))]


@pytest.fixture
def start_scoring(start, monkeypatch):
    """Its pools `ask` for an echo, and check it."""
    monkeypatch.setattr("tests.support.scripted_pool.Asked", check_echo)

    async def start_scoring(*roles, **options):
        pool = await start(*roles, **options)
        for engine in pool.engines:
            score_prompts(engine.core.model)
        return pool

    return start_scoring


async def check_echo(backend, prompt, max_tokens):
    sampling = SamplingParams(echo=True, logprobs=0, n=2, max_tokens=max_tokens)
    [rendered] = await backend.render([prompt], sampling)
    control = JobControl(Allowance(max_tokens, final=True))
    job = Job(request_id="echo", rendered=rendered, sampling=sampling, salt=b"a", control=control)
    await backend.execute(job, (events := []).append)
    usage = events.pop()
    for choice in whole_choices([one.output for one in events if isinstance(one, JobOutput)], 2):
        assert [one.chosen.logprob for one in choice.logprobs] == LOGPROBS + [-1] * max_tokens
    assert (usage.computed_tokens, usage.reused_tokens, usage.output_tokens) == (50, 0, 2 * max_tokens)


@pytest.mark.parametrize("kind", KINDS)
async def test_the_prefiller_scores_even_a_cached_prompt_and_the_decoder_takes_its_pages(start_scoring, kind):
    pool = await start_scoring("decode", "prefill", kind=kind)
    for turn, max_tokens in enumerate((3, 0), 1):
        await pool.ask(max_tokens=max_tokens)
        assert pool.engines[1].computed == turn * len(PROMPT)
    assert pool.engines[0].computed < len(PROMPT) // 2


@pytest.mark.parametrize("roles", [("decode", "prefill"), ("decode", "decode")], ids=str)
async def test_another_replica_scores_it_again_if_one_dies_halfway(start_scoring, roles):
    pool = await start_scoring(*roles)
    for engine in pool.engines:
        engine.steps_left = 2
    checking = asyncio.create_task(pool.ask(max_tokens=3))
    await eventually(lambda: any(engine.computed == 32 for engine in pool.engines))
    other, halfway = sorted(pool.engines, key=lambda engine: engine.computed)
    halfway.kill()
    other.steps_left = None
    await checking
