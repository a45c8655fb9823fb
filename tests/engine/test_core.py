import pytest

from harness.checkpoints import END, TURN, VOCAB_SIZE
from saltgate.engine import InvalidRequestError, SamplingParams
from saltgate.engine.messages import Allowance, Delta, Finished, Generate
from tests.support.engines import ScriptedEngine


def saying(tokenizer, script, **options):
    return ScriptedEngine(tokenizer, lambda sequence: script[sequence.output_length], **options)


def reply(tokenizer, script, **sampling):
    engine = saying(tokenizer, script)
    engine.add(Generate("r", [1], SamplingParams(**sampling), b""))
    events = engine.run_to_end()
    return [event for event in events if isinstance(event, Delta)], events[-1]


def test_a_stop_string_leaks_neither_as_text_nor_as_logprobs_and_the_bill_ends_with_it(tokenizer):
    deltas, end = reply(tokenizer, b"abDEFGHIJxyz", stop=["DEFGHIJ"], logprobs=0)
    whole = Delta.joined(deltas)
    assert (whole.text, whole.finish_reason, end.output_tokens) == ("ab", "stop", 9)
    assert [token.chosen.raw for token in whole.logprobs] == [b"a", b"b"]


def test_the_first_of_many_stop_strings_to_come_ends_the_reply(tokenizer):
    stops = [f"<{number}>" for number in range(256)]
    deltas, end = reply(tokenizer, b"a<256><25<137><1>", stop=stops)
    assert (Delta.joined(deltas).text, deltas[-1].stop_string, end.output_tokens) == (
        "a<256><25",
        "<137>",
        14,
    )


def test_an_emoji_of_four_tokens_arrives_whole_with_its_raw_bytes(tokenizer):
    deltas, _ = reply(tokenizer, "🧂".encode(), max_tokens=4, logprobs=0)
    assert [delta.text for delta in deltas] == ["", "", "", "🧂"]
    assert b"".join(token.chosen.raw for token in deltas[-1].logprobs) == "🧂".encode()


def test_the_end_token_is_billed_but_not_shown_and_frees_held_text(tokenizer):
    deltas, end = reply(tokenizer, [*b"aDE", END], stop=["DEF"], logprobs=0)
    whole = Delta.joined(deltas)
    assert (whole.text, len(whole.logprobs), whole.finish_reason, end.output_tokens) == ("aDE", 3, "stop", 4)


def test_control_tokens_add_no_text(tokenizer):
    deltas, _ = reply(tokenizer, [97, END, TURN, 98], max_tokens=4, ignore_eos=True)
    assert (Delta.joined(deltas).text, deltas[-1].finish_reason) == ("ab", "length")


def test_stop_strings_wait_for_min_tokens(tokenizer):
    deltas, _ = reply(tokenizer, b"a.b.c.", stop=["."], min_tokens=3)
    assert Delta.joined(deltas).text == "a.b"


@pytest.mark.parametrize("limit", range(1, 10))
def test_delivered_equals_billed_equals_the_limit(tokenizer, limit):
    deltas, end = reply(tokenizer, b"x" * 20, max_tokens=limit)
    assert len(Delta.joined(deltas).text) == end.output_tokens == limit


def test_a_cold_prompt_that_is_preempted_and_resumed_reads_nothing(tokenizer):
    engine = saying(tokenizer, b"x" * 20, blocks=8)
    for first_token in (1, 2):
        engine.add(Generate(str(first_token), [first_token] * 12, SamplingParams(max_tokens=10), b""))
    endings = [event for event in engine.run_to_end() if isinstance(event, Finished)]
    assert engine.scheduler.preemptions > 0
    assert [(end.reused_tokens, end.computed_prompt_tokens, end.output_tokens) for end in endings] == [
        (0, 12, 10)
    ] * 2


def test_an_abort_during_prefill_counts_what_was_computed(tokenizer):
    engine = saying(tokenizer, b"x", budget=8)
    engine.add(Generate("r", [1] * 40, SamplingParams(), b""))
    engine.step()
    engine.step()
    assert engine.abort("r") == [Finished("r", 0, 16, 0, aborted=True)]
    assert engine.abort("r") == []


def test_choices_share_the_work_on_their_prompt(tokenizer):
    engine = saying(tokenizer, b"x")
    engine.add(Generate("r", [1] * 41, SamplingParams(n=4, max_tokens=1), b""))
    assert engine.run_to_end()[-1] == Finished("r", 0, 41, 4, aborted=False)
    assert sum(engine.model.step_sizes) == 41 + 3


def test_a_running_stream_gets_a_token_in_each_step_of_anothers_prefill(tokenizer):
    engine = saying(tokenizer, b"x" * 50, budget=8)
    engine.add(Generate("stream", [1], SamplingParams(max_tokens=50), b""))
    engine.step()
    engine.add(Generate("long", [2] * 100, SamplingParams(max_tokens=1), b""))
    for _ in range(10):
        assert [event.request_id for event in engine.step() if isinstance(event, Delta)] == ["stream"]


@pytest.mark.parametrize("prompt", [[], [-1], [VOCAB_SIZE], [1] * 256])
def test_a_bad_prompt_is_refused_and_leaves_nothing_behind(tokenizer, prompt):
    engine = saying(tokenizer, b"x")
    with pytest.raises(InvalidRequestError):
        engine.add(Generate("r", prompt, SamplingParams(), b""))
    assert (engine.request_count, engine.step()) == (0, [])


def test_a_reply_waits_at_its_allowance_without_blocks_and_ends_on_a_final_one(tokenizer):
    engine = saying(tokenizer, b"abcdefghijkl")
    engine.add(Generate("r", [1] * 9, SamplingParams(n=2, stop=["hX"]), b"", Allowance(4, final=False)))
    events = []
    for allowance in (Allowance(8, final=False), Allowance(8, final=True), None):
        while engine.has_work:
            events += engine.step()
        assert engine.pool.free_blocks == engine.pool.block_count
        if allowance:
            engine.allow("r", allowance)
    for choice in range(2):
        whole = Delta.joined(
            [event for event in events if isinstance(event, Delta) and event.choice == choice]
        )
        assert (whole.text, whole.finish_reason) == ("abcdefgh", "length")
    assert events[-1] == Finished("r", 0, 9, 16, aborted=False)


def test_a_waiting_reply_can_be_aborted(tokenizer):
    engine = saying(tokenizer, b"abcdefgh")
    engine.add(Generate("r", [1], SamplingParams(), b"", Allowance(4, final=False)))
    while engine.has_work:
        engine.step()
    assert engine.abort("r") == [Finished("r", 0, 1, 3, aborted=True)]


def test_a_probe_says_what_would_be_reused_under_that_salt_alone(tokenizer):
    engine = saying(tokenizer, b"x")
    engine.add(Generate("r", [1] * 12, SamplingParams(max_tokens=1), b"mine"))
    engine.run_to_end()
    assert [engine.cached_tokens([1] * 12, salt) for salt in (b"mine", b"other")] == [8, 0]
