import re

import pytest
from msgspec.structs import replace

from harness.checkpoints import END, OTHER_END, VOCAB_SIZE, write_reciter
from saltgate.engine import LLM, OutputConstraint, SamplingParams
from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.core.preparation import Preparer
from saltgate.engine.messages import Generate
from saltgate.engine.text.bad_words import spellings_of
from saltgate.engine.text.tokenizer import Tokenizer
from tests.support.engines import ScriptedDrafter
from tests.support.padding_tokenizer import padding_tokenizer

EXACT = {"dtype": "float32", "quantization": "none", "kv_cache_tokens": 1024}
ONLY_ABC = SamplingParams(max_tokens=60, n=4, seed=1, temperature=2, logit_bias=dict.fromkeys(b"abc", 60))


@pytest.fixture(scope="module")
def llm(tiny_model):
    return LLM(tiny_model, speculative="off", **EXACT)


def texts(llm, sampling, prompt="x"):
    return [one.text for one in llm.generate([prompt], sampling)[0].choices]


def test_a_word_never_comes_and_all_but_its_last_token_may(llm):
    assert set(re.findall("abc|bb", " ".join(texts(llm, ONLY_ABC)))) == {"abc", "bb"}
    replies = " ".join(texts(llm, replace(ONLY_ABC, bad_words=["abc", " bb"])))
    assert not re.search("abc|bb", replies)
    assert "aba" in replies
    assert "bc" in replies


def test_the_prompt_is_no_part_of_a_word(llm):
    sampling = SamplingParams(max_tokens=3, logit_bias={97: 100, 98: 50}, bad_words=["aa"])
    assert texts(llm, sampling, prompt="a") == ["aba"]


@pytest.mark.parametrize("way", ["working ahead", "speculation"])
def test_the_reply_is_the_same_when_steps_overlap_or_have_drafts(llm, tiny_model, way):
    sampling = replace(ONLY_ABC, bad_words=["abc", "bb", "caa"])
    other = LLM(tiny_model, speculative="off" if way == "working ahead" else "ngram", **EXACT)
    if speculator := other._core._speculator:
        speculator._free_rows, speculator.drafter = 64, ScriptedDrafter(lambda one: 97 + len(one.tokens) % 3)
    other._core._works_ahead = not speculator
    [completion] = other.generate(["x"], sampling)
    assert [one.text for one in completion.choices] == texts(llm, sampling)
    assert completion.accepted_tokens > 10 or not speculator


def test_a_grammar_keeps_to_the_other_choices_and_wins_where_it_has_none(llm):
    either = SamplingParams(n=8, seed=0, constraint=OutputConstraint("choice", ["sea", "set"]))
    assert set(texts(llm, replace(either, bad_words=["sea"]))) == {"set"}
    assert set(texts(llm, replace(either, bad_words=["sea", "set", "s", "<|end|>", "<|done|>"]))) <= {
        "sea",
        "set",
    }


def test_bans_that_would_leave_no_token_are_lifted(llm):
    every_end = [one for one in range(VOCAB_SIZE) if one not in (97, 98, END, OTHER_END)]
    sampling = SamplingParams(max_tokens=4, min_tokens=4, stop_token_ids=every_end, logit_bias={98: 100})
    assert texts(llm, replace(sampling, bad_words=["b"])) == ["aaaa"]
    assert texts(llm, replace(sampling, bad_words=["a", "b"])) == ["bbbb"]


def test_a_word_is_banned_with_and_without_a_space_and_a_control_token_by_its_name(tmp_path):
    tokenizer = Tokenizer(Checkpoint(write_reciter(tmp_path, [" salt", "salt"])))
    assert spellings_of([" salt", "salt"], tokenizer) == [[VOCAB_SIZE + 1], [VOCAB_SIZE]]
    assert [END] in spellings_of(["<|end|>"], tokenizer)


def test_a_tokenizer_that_pads_its_texts_gives_both_spellings_too(tmp_path):
    assert spellings_of(["salt"], padding_tokenizer(tmp_path, ["salt", "▁salt"])) == [[0], [1]]


def test_words_and_a_constraint_reach_the_engine_only_in_the_form_that_it_reads(tokenizer):
    sampling = SamplingParams(bad_words=["a"], constraint=OutputConstraint("regex", "b"))
    request = (
        Preparer(sampling, tokenizer).prepare([1], None, None).applied_to(Generate("r", [1], sampling, b""))
    )
    assert (request.sampling, request.bad_words) == (SamplingParams(), [[97], [32, 97]])
