"""A random model is steered by `logit_bias`, so that it would reason for ever."""

import json
from copy import copy
from functools import cache

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from harness.checkpoints import TEMPLATE, VOCAB_SIZE, write_checkpoint, write_reciter, write_tokenizer
from saltgate.engine import LLM, OutputConstraint, SamplingParams
from saltgate.engine.text.formats import ReplyLayout
from saltgate.engine.text.reader import ReplyReader
from saltgate.engine.text.reasoning import ReasoningBudget, state_in
from tests.support.engines import ScriptedDrafter

THINK, END_THINK = "<think>", "</think>"
HI = [{"role": "user", "content": "Hi"}]
THINKING = TEMPLATE.replace("assistant:", "assistant:<think>\n")
ONLY_A = SamplingParams(max_tokens=30, logit_bias={97: 100})

with_each_marker = pytest.mark.parametrize("marker_tokens", [1, len(END_THINK)])


@pytest.fixture(scope="module")
def llm_with(tmp_path_factory):
    """Its template opens the reasoning."""

    @cache
    def llm_with(marker_tokens, way="plain"):
        folder = write_tokenizer(write_checkpoint(tmp_path_factory.mktemp("thinker")), template=THINKING)
        if marker_tokens == 1:
            inner = tokenizers.Tokenizer.from_file(file := str(folder / "tokenizer.json"))
            inner.add_special_tokens([THINK, END_THINK])
            inner.save(file)
        llm = LLM(folder, kv_cache_tokens=1024, speculative="ngram" if way == "speculation" else "off")
        if speculator := llm._core._speculator:
            speculator._free_rows, speculator.drafter = 64, ScriptedDrafter(lambda _: 97)
        llm._core._works_ahead = way == "working ahead"
        return llm

    return llm_with


@with_each_marker
@pytest.mark.parametrize("way", ["plain", "working ahead", "speculation"])
def test_each_choice_ends_its_reasoning_at_the_budget_and_then_answers(llm_with, marker_tokens, way):
    for budget in (0, 1, 2, 9):
        completion = llm_with(marker_tokens, way).chat(HI, replace(ONLY_A, reasoning_budget=budget, n=2))
        expected = "a" * budget + END_THINK + "a" * (30 - budget - marker_tokens)
        assert [one.text for one in completion.choices] == [expected] * 2
    assert completion.accepted_tokens > 10 or way != "speculation"


def test_steps_overlap_at_the_end_of_reasoning_too(llm_with, monkeypatch):
    llm, early = llm_with(1, "working ahead"), []
    start = llm._core._runner.start

    def noting(chunks):
        early.append(chunks[0].stop > len(chunks[0].sequence.tokens))
        return start(chunks)

    monkeypatch.setattr(llm._core._runner, "start", noting)
    llm.chat(HI, replace(ONLY_A, reasoning_budget=20))
    assert early == [False] + [True] * 30


@with_each_marker
@pytest.mark.parametrize("way", ["plain", "speculation"])
def test_the_answer_keeps_to_its_grammar(llm_with, marker_tokens, way):
    schema = {"type": "array", "items": {"enum": ["a", 1]}, "maxItems": 2}
    sampling = SamplingParams(n=8, seed=0, max_tokens=80, constraint=OutputConstraint("json", schema))
    for choice in llm_with(marker_tokens, way).chat(HI, replace(sampling, reasoning_budget=5)).choices:
        assert isinstance(json.loads(choice.text.partition(END_THINK)[2]), list)
        # The grammar lets no character be cut, and this model may take four tokens for one.
        assert 5 <= choice.token_ids.index(VOCAB_SIZE + 1 if marker_tokens == 1 else ord("<"), 5) <= 5 + 3


@with_each_marker
def test_the_budget_outranks_bans_and_bias(llm_with, marker_tokens):
    bias = {97: 100, ord("<"): -100}
    sampling = replace(ONLY_A, reasoning_budget=2, bad_words=[END_THINK], logit_bias=bias, logprobs=0)
    [choice] = llm_with(marker_tokens).chat(HI, sampling).choices
    assert choice.text.startswith(f"aa{END_THINK}a")
    assert choice.logprobs[2].chosen.logprob < -0.1  # the model's own


@pytest.mark.parametrize(
    ("prompt", "is_open"),
    [
        ("<think>", True),
        ("<think>So", True),
        ("a", False),
        ("<think>a</think>", False),
        ("<think><|turn|>", False),
    ],
)
def test_a_plain_prompt_has_reasoning_if_its_last_turn_leaves_that_open(llm_with, prompt, is_open):
    [completion] = llm_with(1).generate([prompt], replace(ONLY_A, reasoning_budget=3))
    assert (END_THINK in completion.text) == is_open


def test_a_reply_that_opens_its_own_reasoning_is_cut_only_past_the_budget(tmp_path):
    llm = LLM(write_reciter(tmp_path, ["\n\n", THINK, "One.", "Two.", END_THINK, "Answer."]))
    replies = [llm.chat(HI, SamplingParams(temperature=0, reasoning_budget=one)).text for one in (0, 1, 2, 3)]
    assert replies == [f"\n\n<think>{one}</think>Answer." for one in ("", "One.", "One.Two.", "One.Two.")]


@pytest.mark.parametrize("script", [["Plain.", THINK, "Text."], ["<thin", "k>", "Text."]], ids=str)
def test_a_reply_without_reasoning_is_left_alone(tmp_path, script):
    """The second model has no marker in its template or vocabulary, so it is not one that reasons."""
    llm = LLM(write_reciter(tmp_path, script))
    assert llm.chat(HI, SamplingParams(temperature=0, reasoning_budget=0)).text == "".join(script)


PIECES = ["<think>", "<", "think", ">", "</", "</think>", ">\n", " ", "a", ""]


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from(PIECES), max_size=12),
    st.sampled_from([["</think>"], ["</", "think", ">"]]),
    st.integers(0, 4),
    st.booleans(),
)
def test_the_reader_counts_no_more_than_the_budget_and_the_markers(wanted, closing, tokens, is_thinking):
    layout = ReplyLayout(may_think=True, is_thinking=is_thinking)
    budget, reader = (
        ReasoningBudget(
            tokens,
            state_in(layout),
            layout.reasoning,
            list(map(PIECES.index, closing)),
            lambda at: PIECES[at].encode(),
        ),
        ReplyReader(layout),
    )
    reply, unmoved = [], copy(budget)
    for piece in [*wanted, *"a" * 9]:
        forced = budget.forced_after(reply, [])
        assert forced == unmoved.forced_after([], reply)
        assert forced is None or reader._state == reader._reasoning
        reply.append(PIECES.index(piece) if forced is None else forced)
        budget.advance(reply[-1])
        reader.read(PIECES[reply[-1]], 1, is_last=False)
    assert reader._state != reader._reasoning
    assert reader.reasoning_tokens <= (not is_thinking) + tokens + len(closing)
