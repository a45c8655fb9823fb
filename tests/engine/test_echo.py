"""A prompt that comes back with its logprobs. `models/test_families.py` compares those with transformers."""

import pytest
from msgspec.structs import replace

from harness.checkpoints import BOS, END, TURN, write_tokenizer
from saltgate.engine import LLM, SamplingParams
from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.core.echo import Echo
from saltgate.engine.messages import Delta, Generate, PromptLogprobs, Sample
from saltgate.engine.sampling.logprobs import ROWS_AT_ONCE
from saltgate.engine.text.tokenizer import Tokenizer
from tests.engine.test_scheduler_properties import Simulation, expected_reply
from tests.support.engines import KINDS, ScriptedEngine
from tests.support.padding_tokenizer import padding_tokenizer
from tests.support.scoring import logprob_of, score_prompts
from tests.support.sweeps import sized

SCORED = SamplingParams(echo=True, logprobs=1, max_tokens=1, temperature=0)


@pytest.fixture(scope="module")
def llm(tiny_model):
    return LLM(tiny_model, kv_cache_tokens=256)


def choice_of(llm, prompt, **changes):
    return llm.generate([prompt], replace(SCORED, **changes))[0].choices[0]


def test_offsets_count_characters_and_go_on_into_the_reply(llm):
    choice = choice_of(llm, "é<|turn|>b", max_tokens=2, logit_bias={97: 100})
    assert (choice.text, choice.token_ids) == ("é<|turn|>baa", [97, 97])
    assert [one.chosen.raw for one in choice.logprobs] == [b"\xc3", b"\xa9", b"<|turn|>", b"b", b"a", b"a"]
    assert [one.text_offset for one in choice.logprobs] == [0, 0, 1, 9, 10, 11]


def test_token_ids_come_back_as_their_text(llm):
    assert choice_of(llm, [BOS, *b"a\xff", TURN], max_tokens=0).text == "<s>a\ufffd<|turn|>"


@pytest.mark.parametrize(
    "ending", [{"logit_bias": {END: 100}}, {"stop_token_ids": [97]}, {"stop": ["a"]}], ids=str
)
def test_the_token_that_ends_the_reply_has_logprobs_because_harnesses_count_back_from_it(llm, ending):
    choice = choice_of(llm, "xyz", **{"logit_bias": {97: 100}} | ending)
    assert (choice.text, choice.finish_reason, len(choice.logprobs)) == ("xyz", "stop", 4)


def test_a_stop_string_in_the_prompt_stops_nothing(llm):
    assert choice_of(llm, "x\ny", stop=["\n", "ya"], max_tokens=2, logit_bias={97: 100}).text == "x\nyaa"


def test_only_logprobs_keep_a_prompt_from_the_cache_and_it_is_cached_all_the_same(llm):
    settings = SCORED, replace(SCORED, logprobs=None), SCORED
    completions = [llm.generate(["salt " * 10], sampling, salt="own")[0] for sampling in settings]
    assert [(one.reused_tokens, len(one.choices[0].logprobs)) for one in completions] == [
        (0, 51),
        (48, 0),
        (0, 51),
    ]
    assert len({one.text for one in completions}) == 1


@pytest.mark.parametrize("works_ahead", [False, True])
def test_a_prompt_may_fill_the_context_and_its_logits_come_a_few_rows_at_a_time(tiny_model, works_ahead):
    llm, rows = LLM(tiny_model, max_model_len=256), []
    llm._core._works_ahead, model = works_ahead, llm._core._runner.model
    head, model.head = model.head, lambda states: rows.append(len(states)) or head(states)
    for choice in llm.generate([[1] * 256], replace(SCORED, max_tokens=0, n=2))[0].choices:
        assert (choice.token_ids, choice.finish_reason, len(choice.logprobs)) == ([], "length", 256)
    assert max(rows) == ROWS_AT_ONCE


def echoed(tokenizer, text):
    """Its text, and what lies between each token's offset and the next."""
    token_ids = tokenizer.encode(text, 1000)
    echo = Echo(token_ids, text, tokenizer, is_scored=True)
    echo.note(PromptLogprobs("r", 1, [Sample(one, -1.0) for one in token_ids[1:]]))
    delta = echo.added_to(Delta("r", 0, [], "", [], "length"))
    offsets = [one.text_offset for one in delta.logprobs]
    return [delta.text[start:stop] for start, stop in zip(offsets, [*offsets[1:], None], strict=True)]


def test_a_text_comes_back_as_it_was_sent_whatever_the_tokenizer_adds_or_changes(tmp_path):
    assert echoed(Tokenizer(Checkpoint(write_tokenizer(tmp_path, adds_bos=True))), "a<s>") == ["", "a", "<s>"]
    pieces = ["the", " the", " caf", "e\u0301", " the", " caf", "e\u0301", "s"]
    assert echoed(padding_tokenizer(tmp_path, ["▁the", "▁caf", "é", "s"]), "".join(pieces)) == pieces


@pytest.mark.parametrize("kind", KINDS)
def test_each_token_is_scored_once_whatever_the_scheduler_does(tokenizer, kind):
    preempted_midway = 0
    for seed in range(sized(45, thorough=90)):
        simulation = Simulation(tokenizer, seed, kind=kind, echo=True, logprobs=0)
        score_prompts(simulation.engine.model)
        scheduler, unscored = simulation.engine.scheduler, []
        preempt = scheduler._preempt
        scheduler._preempt = lambda one, seen=unscored, preempt=preempt: (
            seen.append(one.unscored),
            preempt(one),
        )
        for name, events in simulation.run().events.items():
            prompt, samples = (request := simulation.requests[name]).prompt, []
            for event in (one for one in events if isinstance(one, PromptLogprobs)):
                assert event.start == 1 + len(samples)
                samples += event.samples
            expected = [Sample(prompt[index], logprob_of(prompt, index)) for index in range(1, len(prompt))]
            assert samples == (expected if events[-1].output_tokens else expected[: len(samples)])
            assert events[-1].reused_tokens == 0
            if not events[-1].aborted:
                reply = [one.token_ids[0] for one in events if isinstance(one, Delta) and not one.choice]
                assert reply == expected_reply(request, 0, simulation.context)
        preempted_midway += sum(bool(one and one.start) for one in unscored)
    assert preempted_midway >= 10


def test_the_logits_of_a_scored_prompt_count_against_a_latency_target(tokenizer):
    def seconds_for(chunks):
        return 0.002 + sum(0.0002 * (one.stop - one.start) + 0.0006 * one.logit_rows for one in chunks)

    engine = ScriptedEngine(
        tokenizer, lambda _: 97, blocks=512, budget=256, targets=(None, 0.02), seconds_for=seconds_for
    )
    score_prompts(engine.model)
    engine.add(Generate("stream", [1], SamplingParams(max_tokens=1000), b""))
    times = []
    for number in range(8):
        engine.add(Generate(str(number), [number] * 300, replace(SCORED, echo=number % 2 == 1), b""))
        while engine.request_count > 1:
            before = engine.model.now
            engine.step()
            times.append(engine.model.now - before)
    assert 0.012 < max(times[len(times) // 2 :]) <= 0.02
