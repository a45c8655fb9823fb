import json
import random
from collections import Counter
from functools import cache

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from harness.checkpoints import VOCAB_SIZE, write_checkpoint, write_reciter
from harness.heads import write_head
from saltgate.engine import LLM, ModelError, OutputConstraint, SamplingParams
from saltgate.engine.grammar import matcher
from saltgate.engine.grammar.source import grammars_for
from saltgate.engine.kernels.layout import DrawParams
from saltgate.engine.kernels.reference.draw import probabilities
from saltgate.engine.messages import Allowance, Delta, Generate, SchedulingParams
from saltgate.engine.sampling import rejection
from saltgate.engine.speculation import growing_text, lookup
from saltgate.engine.speculation.lookup import NgramDrafter, SuffixDrafter
from saltgate.engine.text.chat import Chat, JsonAnswer
from saltgate.engine.text.formats import ReplyLayout
from tests.support.engines import ScriptedDrafter, ScriptedEngine, sequence_of

PROMPTS = ["abcabcabcabcabcabcabcab", "The salt road runs east. The salt road runs", "x"]
EXACT = {"device": "cpu", "dtype": "float32", "quantization": "none", "threads": 1, "kv_cache_tokens": 2048}


@pytest.fixture(scope="module")
def llm_with(tiny_model, tmp_path_factory):
    """Its draft model is itself with some noise, and so is often right and often wrong."""
    draft = write_checkpoint(tmp_path_factory.mktemp("draft"))
    weights = load_file(file := draft / "model.safetensors")
    save_file({name: one + torch.randn_like(one) * 0.015 for name, one in weights.items()}, file)

    @cache
    def head():
        """Its weights are random, but its vocabulary is a few of the tokens that it will have to draft."""
        params = SamplingParams(n=8, max_tokens=3, temperature=0.9, top_k=4, ignore_eos=True)
        completions = [llm_with("off").generate(["abcabcab"], replace(params, seed=at))[0] for at in range(8)]
        seen = Counter(at for one in completions for choice in one.choices for at in choice.token_ids[1:])
        token_ids = sorted(token for token, _ in seen.most_common(6))
        return write_head(tmp_path_factory.mktemp("head"), token_ids=token_ids)

    @cache
    def llm_with(drafter, **settings):
        folder = {"draft": lambda: str(draft), "eagle3": lambda: str(head())}.get(drafter)
        llm = LLM(tiny_model, speculative=drafter, draft_model=folder and folder(), **EXACT | settings)
        if speculator := llm._core._speculator:  # as on hardware where drafts pay, for models of one size too
            speculator._free_rows = speculator.drafter._free_rows = 64
            speculator.drafter.cost /= 50
        return llm

    return llm_with


def counts(completions):
    return sum(one.drafted_tokens for one in completions), sum(one.accepted_tokens for one in completions)


@pytest.mark.parametrize("drafter", ["ngram", "suffix", "draft", "eagle3"])
@pytest.mark.parametrize(
    ("settings", "sampling"),
    [
        ({}, {"temperature": 0}),
        ({}, {"temperature": 0, "frequency_penalty": 0.3, "repetition_penalty": 1.1, "logit_bias": {97: 4}}),
        ({}, {"temperature": 0.3, "seed": 5, "n": 2}),
        ({"kv_cache_tokens": 176, "max_num_batched_tokens": 24}, {"temperature": 0}),
        ({"quantization": "int8", "kv_cache_dtype": "int8"}, {"temperature": 0}),
    ],
    ids=["greedy", "penalties", "seeded", "preempted", "quantized"],
)
def test_the_output_is_the_same_with_each_drafter_and_with_none(llm_with, drafter, settings, sampling):
    params = SamplingParams(max_tokens=100, ignore_eos=True, logprobs=2, **sampling)
    expected, drafted = llm_with("off", **settings).generate(PROMPTS, params), []
    for _ in range(2):  # the second time from the cache, and from the history
        drafted += (completions := llm_with(drafter, **settings).generate(PROMPTS, params))
        for own, plain in zip(completions, expected, strict=True):
            for choice, wanted in zip(own.choices, plain.choices, strict=True):
                assert (choice.token_ids, choice.text) == (wanted.token_ids, wanted.text)
                logprobs = ([token.chosen.logprob for token in one.logprobs] for one in (choice, wanted))
                assert next(logprobs) == pytest.approx(next(logprobs), abs=1e-3)
    assert counts(expected) == (0, 0)
    assert counts(drafted)[0] > counts(drafted)[1] >= (drafter != "ngram") * 50


@pytest.mark.parametrize("drafter", ["suffix", "draft"])
def test_a_reply_under_a_grammar_is_the_same_too(llm_with, drafter, monkeypatch):
    monkeypatch.setattr(matcher, "MASK_WAIT_SECONDS", 60)  # a late mask would cost a step its drafts
    schema = {"type": "array", "items": {"enum": ["rock salt", "sea salt"]}, "minItems": 6, "maxItems": 6}
    texts, source = [], grammars_for(Chat([], answer=JsonAnswer(schema, "")), ReplyLayout())[0].source
    for core in (llm_with(name)._core for name in ("off", drafter, drafter)):
        core.add(Generate("r", list(b"salts"), SamplingParams(temperature=0), b"", grammar=source))
        events = []
        while core.request_count:
            events += core.step()
        texts.append(Delta.joined([one for one in events if isinstance(one, Delta)]).text)
    assert len(json.loads(texts[0])) == 6
    assert texts == texts[:1] * 3
    assert events[-1].drafted_tokens > 0
    assert events[-1].accepted_tokens > 20 or drafter == "draft"


def chi_squared_p(llm, plain):
    """Of the second and third tokens together, which are drafted, against the model's exact distribution."""
    prompt, draw = list(b"abcabcab"), DrawParams(0.9, 4, 1, 0, 0)
    params = SamplingParams(
        n=8, max_tokens=4, temperature=draw.temperature, top_k=draw.top_k, ignore_eos=True
    )
    completions = [llm.generate([prompt], params)[0] for _ in range(150)]
    seen = Counter(tuple(choice.token_ids[:3]) for one in completions for choice in one.choices)
    chances, runner = {(): 1.0}, plain._core._runner
    for _ in range(3):
        with torch.inference_mode():
            logits = {
                one: runner.model.logits(runner.read_alone([*prompt, *one]))[-1, :VOCAB_SIZE]
                for one in chances
            }
        chances = {
            (*one, token): chances[one] * chance
            for one in chances
            for token, chance in enumerate(probabilities(logits[one], draw).tolist())
            if chance
        }
    drafted, accepted = counts(completions)
    assert drafted > 300
    assert accepted > 50
    if not seen.keys() <= chances.keys():
        return 0
    common = [one for one, chance in chances.items() if chance * seen.total() >= 5]
    cells = [(seen[one], chances[one] * seen.total()) for one in common]
    cells += [(seen.total() - sum(one for one, _ in cells), seen.total() - sum(one for _, one in cells))]
    statistic = sum((observed - expected) ** 2 / expected for observed, expected in cells if expected > 1e-3)
    return float(torch.special.gammaincc(torch.tensor((len(cells) - 1) / 2), torch.tensor(statistic / 2)))


@pytest.fixture
def p_value_with(llm_with, monkeypatch):
    seeds = iter(range(10**6))
    monkeypatch.setattr("saltgate.engine.scheduler.sampling_plan.secrets.randbits", lambda _bits: next(seeds))
    return lambda drafter: chi_squared_p(llm_with(drafter), llm_with("off", kv_cache_tokens=64))


@pytest.mark.parametrize("drafter", ["suffix", "draft", "eagle3"])
def test_the_sampled_distribution_is_unchanged(p_value_with, drafter):
    assert p_value_with(drafter) > 0.01


@pytest.mark.parametrize("fault", ["accepts too much", "draws again from the model"])
def test_that_test_fails_with_a_broken_sampler(p_value_with, monkeypatch, fault):
    right = rejection.rejection_weights

    def broken(drafts, drafted, wanted, noises):
        if fault == "accepts too much":
            return right(drafts, drafted, wanted, noises / 3)
        weights = right(drafts, drafted, wanted, noises)
        return torch.where(weights.gather(1, drafts[:, None]) > 0, weights, wanted)

    monkeypatch.setattr(rejection, "rejection_weights", broken)
    assert p_value_with("draft") < 1e-4


def test_a_draft_model_must_have_the_same_tokens(tiny_model, tmp_path):
    other = write_reciter(tmp_path, ["one", "two"])
    with pytest.raises(ModelError, match="tokenizers differ"):
        LLM(other, draft_model=str(tiny_model))
    with pytest.raises(ModelError, match="no draft_model"):
        LLM(tiny_model, speculative="draft")
    with pytest.raises(ModelError, match="speculative is ngram"):
        LLM(tiny_model, speculative="ngram", draft_model=str(tiny_model))


def reciting(tokenizer, script, drafter=None, most=None, **options):
    def next_token(sequence):
        return script[sequence.output_length % len(script)]

    options = {"free_rows": 32, "blocks": 512} | options
    return ScriptedEngine(
        tokenizer, next_token, drafter=drafter or ScriptedDrafter(next_token, most), **options
    )


def reply(engine, salt=b"", owner="", allowance=None, **sampling):
    engine.add(
        Generate("r", [1], SamplingParams(**sampling), salt, allowance, scheduling=SchedulingParams(owner))
    )
    *events, end = engine.run_to_end()
    return Delta.joined([event for event in events if isinstance(event, Delta)]), end


def test_text_logprobs_and_bill_end_at_a_stop_among_accepted_drafts(tokenizer):
    engine = reciting(tokenizer, b"ab.defghijkl", most=8)
    whole, end = reply(engine, stop=["."], logprobs=0)
    assert engine.model.step_sizes == [1, 9]
    assert (whole.text, len(whole.logprobs), end.output_tokens, end.drafted_tokens) == ("ab", 2, 3, 8)
    assert engine.pool.free_blocks == engine.pool.block_count


@pytest.mark.parametrize("limit", range(1, 10))
def test_with_four_drafts_delivered_equals_billed_equals_the_limit(tokenizer, limit):
    for limits in ({"max_tokens": limit}, {"allowance": Allowance(limit, final=True)}):
        whole, end = reply(reciting(tokenizer, b"abcdefghijklmnop", most=4), **limits)
        assert len(whole.text) == end.output_tokens == limit


def test_drafts_do_not_run_past_what_was_paid_for(tokenizer):
    engine = reciting(tokenizer, b"abcdefgh")
    engine.add(Generate("r", [1], SamplingParams(), b"", Allowance(6, final=False)))
    while engine.has_work:
        engine.step()
    assert engine.abort("r")[0].output_tokens == 5


def test_drafts_grow_few_when_they_are_wrong_and_stop_under_load(tokenizer):
    right = reply(reciting(tokenizer, b"x", free_rows=4), max_tokens=200)[1]
    wrong = reply(reciting(tokenizer, b"x", ScriptedDrafter(lambda _: 0), free_rows=4), max_tokens=200)[1]
    assert (right.accepted_tokens > 150, wrong.accepted_tokens, wrong.output_tokens) == (True, 0, 200)
    assert wrong.drafted_tokens < 200 / 3
    assert (
        reply(reciting(tokenizer, b"x", free_rows=4, max_running=16), max_tokens=20, n=16)[1].drafted_tokens
        == 0
    )


def test_n_grams_come_from_the_request_and_suffixes_from_the_salts_history_too(tokenizer):
    script = bytes(range(40, 100))
    engines = [reciting(tokenizer, script, drafter) for drafter in (NgramDrafter(), SuffixDrafter())]
    accepted = [
        [reply(one, max_tokens=length)[1].accepted_tokens for length in (60, 60, 120)] for one in engines
    ]
    assert accepted[0][:2] == [0, 0] == [accepted[1][0], 0]
    assert min(accepted[0][2], accepted[1][1]) > 45


def test_one_tenants_counts_are_the_same_whatever_another_has_sent(tokenizer, monkeypatch):
    monkeypatch.setattr(lookup, "TOKENS_FOR_A_SALT", 200)
    monkeypatch.setattr(lookup, "TOKENS_FOR_AN_OWNER", 400)
    results = []
    for others in (0, 30):
        engine, own = reciting(tokenizer, bytes(range(40, 100)), SuffixDrafter()), []
        for _ in range(2):
            for number in range(others):
                reply(engine, b"a%d" % (number % 10), "a", max_tokens=60)
            own.append(reply(engine, b"b", "b", max_tokens=60)[1])
        results.append([(end.drafted_tokens, end.accepted_tokens) for end in own])
    assert results[0] == results[1]
    assert results[0][0] == (0, 0) < results[0][1]
    assert reply(engine, b"another of b's", "b", max_tokens=60)[1].drafted_tokens == 0
    engine.purge({"b": 1})
    assert reply(engine, b"b", "b", max_tokens=60)[1].drafted_tokens == 0


def test_the_history_is_bounded():
    kept = lookup.ReplyHistory()
    for number in range(2000):
        kept.add(str(number % 70 if number < 200 else 0), b"%d" % (number % 300), [7] * 3000)
    sizes = [sum(map(len, salts.values())) for salts in kept._owners.values()]
    assert (len(sizes), max(sizes) <= lookup.TOKENS_FOR_AN_OWNER) == (lookup.MOST_OWNERS, True)


def test_an_indexed_text_gives_the_drafts_of_a_scanned_one(monkeypatch):
    def drafts():
        drafter, one = NgramDrafter(), sequence_of(text[:50], 50, None, 1000)
        return [one.tokens.append(token) or drafter.propose([one], 1)[0] for token in text[50:]]

    text = random.Random(0).choices([*range(10), 2**21 - 1], k=400)
    scanned = drafts()
    monkeypatch.setattr(growing_text, "MOST_SCANNED", 20)
    assert drafts() == scanned


def test_drafts_whose_masks_are_late_are_not_accepted_and_change_nothing(llm_with, monkeypatch):
    def mask_for_one_draft(self, first, accepted, drafts, masks):
        try_drafts(self, first, accepted, drafts[:1], masks)

    try_drafts = matcher.GrammarMatcher._try_drafts
    monkeypatch.setattr(matcher, "MASK_WAIT_SECONDS", 60)
    monkeypatch.setattr(matcher.GrammarMatcher, "_try_drafts", mask_for_one_draft)
    sampling = SamplingParams(constraint=OutputConstraint("regex", "(abc){10}"))
    [completion] = llm_with("ngram").generate(PROMPTS[:1], sampling)
    assert completion.text == "abc" * 10
    assert completion.accepted_tokens <= 15 < completion.drafted_tokens
