import json
import threading
from dataclasses import replace

import pytest
import torch

from harness.checkpoints import END, VOCAB_SIZE
from saltgate.engine import SamplingParams
from saltgate.engine.grammar.matcher import GrammarMatcher
from saltgate.engine.grammar.source import grammars_for
from saltgate.engine.grammar.vocabulary import _GuidanceTokenizer
from saltgate.engine.messages import Delta, Generate
from saltgate.engine.text.chat import Chat, JsonAnswer, Tool, ToolChoice
from saltgate.engine.text.formats import BARE, CALL_FORMATS, TAGGED, ReplyLayout
from tests.support.engines import ScriptedEngine, sampled
from tests.support.families import layout_of
from tests.support.replies import accepts

NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
CHAT = Chat([], tools=[Tool("loose", None, NUMBER, False, "a"), Tool("strict", None, NUMBER, True, "b")])
GOOD, ODD = TAGGED.write("strict", '{"n": 1}'), TAGGED.write("loose", '{"m": "x"}')
PLAIN, THINKS = ReplyLayout(), ReplyLayout(may_think=True)


def choosing(*choice, **more):
    return replace(CHAT, tool_choice=ToolChoice(*choice, **more))


def answering(schema, chat=None):
    return replace(chat or Chat([]), answer=JsonAnswer(schema, "c"))


@pytest.mark.parametrize(
    ("chat", "layout", "good", "bad"),
    [
        (
            CHAT,
            PLAIN,
            ["", "Hi <tool>", f"Hi\n{GOOD}\n{ODD}"],
            [
                TAGGED.write("other", "{}"),
                TAGGED.write("strict", '{"n": 1, "m": 2}'),
                f"{GOOD} Hi",
                GOOD[:-1],
            ],
        ),
        (choosing("required"), PLAIN, [GOOD, f"{GOOD}\n{GOOD}"], ["", "Hi", f"Hi{GOOD}", ODD]),
        (choosing("required", ["loose"]), PLAIN, [GOOD.replace("strict", "loose")], [GOOD]),
        (choosing("auto", parallel=False), PLAIN, [GOOD], [f"{GOOD}\n{GOOD}"]),
        (choosing("none"), PLAIN, ["", "Hi <tool_call"], [GOOD, "Hi <tool_call>"]),
        (
            CHAT,
            THINKS,
            ["<think>a <tool_call>?</think>\n\nHi", f"<think></think>{GOOD}", GOOD, "<thin"],
            ["<think>a"],
        ),
        (choosing("required"), THINKS, [f"\n<think>a</think>\n{GOOD}", GOOD], ["<think>a</think>Hi"]),
        (answering(NUMBER), replace(THINKS, is_thinking=True), ['a</think>\n\n{"n":1}'], ['{"n":1}']),
        (answering(NUMBER, CHAT), PLAIN, ['{"n": 1}', GOOD], ["Hi", '{"n":  1}', '{ "n": 1}', '{"n": 1}\n']),
        (
            answering({}),
            PLAIN,
            ["9" * 40, f"{'9' * 40}.{'9' * 40}", f'"{"9" * 99}"'],
            ["9" * 41, f"[0.{'9' * 41}]"],
        ),
        (answering({"type": "string", "pattern": "^[0-9]{50}$"}), PLAIN, [f'"{"9" * 50}"'], []),
        (
            answering({"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 0.5}),
            PLAIN,
            ["0.25", "0.000001"],
            ["0", "0.0", "0.5", "0.49999999999999999999"],
        ),
        (
            answering({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}),
            PLAIN,
            ["1234567890123456789", "-5"],
            [str(2**63)],
        ),
        (answering({"type": "number", "maximum": 1.7976931348623157e308}), PLAIN, ["1.5"], []),
        (
            answering(
                {"properties": {"format": {"format": "password"}}, "propertyNames": {"type": "string"}}
            ),
            PLAIN,
            ['{"format": "x"}'],
            [],
        ),
        (answering(None), PLAIN, ['{"a": [1, "\\u00e9"]}'], ["[]", "1"]),
        (
            answering(NUMBER | {"x-guidance": {"whitespace_flexible": True}}),
            PLAIN,
            ['{"n": 1}'],
            ['{\n"n": 1}'],
        ),
        (
            CHAT,
            ReplyLayout(BARE),
            ["Hi", '{"name": "Bo"}', BARE.write("strict", '{"n": 1}')],
            [BARE.write("strict", "{}"), " " + BARE.write("strict", "{}")],
        ),
    ],
)
def test_what_a_grammar_lets_through(tokenizer, chat, layout, good, bad):
    source = grammars_for(chat, layout)[0].source
    assert [text for text in good + bad if accepts(tokenizer, source, text)] == good


@pytest.mark.parametrize("calls", CALL_FORMATS, ids=lambda calls: calls.heads_for("f")[0].strip())
def test_the_most_tools_that_a_request_may_have_fit_in_a_grammar(tokenizer, calls):
    schema = {"properties": {"list": {"type": "array"}}}
    chat = Chat([], tools=[Tool(f"a_tool_with_the_number_{n}", None, schema, False, "") for n in range(1024)])
    text = calls.write("a_tool_with_the_number_12", calls.notation.write("list", "[]"))
    assert accepts(tokenizer, grammars_for(chat, layout_of(calls))[0].source, text)


def test_a_plain_chat_has_no_grammar_and_a_loose_tool_has_a_second_chance(tokenizer):
    assert grammars_for(Chat([]), THINKS) == []
    first, second = grammars_for(choosing("required"), PLAIN)
    assert (first.ignored, [one.param for one in second.ignored]) == ((), ["a"])
    assert accepts(tokenizer, second.source, ODD)


def test_forced_text_is_spelled_even_by_a_tokenizer_that_would_add_a_space(tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer, "encode_reply", lambda text: list(f" {text}".encode()))
    assert _GuidanceTokenizer(tokenizer, VOCAB_SIZE, [END])(b"<|end|>") == list(b"<|end|>")


class RandomEngine(ScriptedEngine):
    """Its logits are noise, and go through the real sampler."""

    def __init__(self, tokenizer, **settings):
        super().__init__(tokenizer, lambda sequence: 0, blocks=256, works_ahead=True, **settings)
        self.model.samples_for = lambda sequences: sampled(torch.zeros(len(sequences), VOCAB_SIZE), sequences)


def replies(events, request_id):
    deltas = [event for event in events if isinstance(event, Delta) and event.request_id == request_id]
    return [
        Delta.joined([one for one in deltas if one.choice == choice])
        for choice in sorted({one.choice for one in deltas})
    ]


@pytest.mark.parametrize("slow_step", ["_begin", "_after"], ids=["compiling", "a mask"])
@pytest.mark.parametrize("caches", [{}, {"window": 3}, {"states": 24}], ids=str)
def test_a_slow_grammar_holds_up_nobody_and_changes_nothing(tokenizer, monkeypatch, slow_step, caches):
    source = grammars_for(answering({"type": "string", "maxLength": 6}), PLAIN)[0].source
    guided = Generate("guided", [1, 2, 3, 4], SamplingParams(seed=1, n=3), b"", grammar=source)
    (engine := RandomEngine(tokenizer)).add(guided)
    expected = replies(engine.run_to_end(), "guided")
    assert len({json.loads(choice.text) for choice in expected}) == 3

    release, real = threading.Event(), getattr(GrammarMatcher, slow_step)
    monkeypatch.setattr(GrammarMatcher, slow_step, lambda *arguments: release.wait(60) and real(*arguments))
    (engine := RandomEngine(tokenizer, **caches)).add(guided)
    events = []
    while slow_step == "_after" and len(replies(events, "guided")) < 3:  # the first masks come at any time
        events += engine.step()
    engine.add(Generate("free", [1], SamplingParams(max_tokens=20, ignore_eos=True), b""))
    events += [event for _ in range(1 + 20) for event in engine.step()]  # one may have started already
    assert [choice.finish_reason for choice in replies(events, "free")] == ["length"]
    assert engine.model.step_sizes[-1] == 1
    release.set()
    assert replies(events + engine.run_to_end(), "guided") == expected


def test_a_grammar_that_cannot_go_on_ends_the_reply_with_what_it_had(tokenizer):
    (engine := RandomEngine(tokenizer)).add(
        Generate("r", [1], SamplingParams(), b"", grammar='start: "ab" stuck\nstuck: stuck "c"')
    )
    *events, finished = engine.run_to_end()
    [reply] = replies(events, "r")
    assert (reply.finish_reason, finished.output_tokens) == ("grammar_failed", len(reply.text))
