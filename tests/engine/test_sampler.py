import random
from collections import Counter

import pytest
import torch
from transformers import generation

from saltgate.engine import SamplingParams
from saltgate.engine.kernels.reference.kernels import Kernels
from saltgate.engine.sampling.sampler import Sampler
from saltgate.engine.scheduler.sampling_plan import Distribution, GenerationDefaults
from saltgate.engine.scheduler.sequence import DraftToken
from tests.support.engines import sampled, sequence_of

DEFAULTS = GenerationDefaults(Distribution(), frozenset([0]))


def sequence(prompt=(9,), output=(), choice=0, **params):
    plan = DEFAULTS.plan(SamplingParams(**params))
    return sequence_of([*prompt, *output], len(prompt), plan, 100, choice)


def sample(logits, sequences):
    return [one for [one] in sampled(logits, sequences).values()]


def draw(logits, count, **params):
    sequences = [sequence(seed=seed, **params) for seed in range(count)]
    return Counter(one.token_id for one in sample(logits.repeat(count, 1), sequences))


def greedy(logits, **options):
    return sample(torch.tensor([logits]), [sequence(temperature=0, **options)])[0].token_id


@pytest.mark.parametrize(
    ("params", "warpers"),
    [
        ({}, []),
        ({"temperature": 0.5}, [generation.TemperatureLogitsWarper(0.5)]),
        ({"top_k": 3}, [generation.TopKLogitsWarper(3)]),
        ({"top_p": 0.7}, [generation.TopPLogitsWarper(0.7)]),
        ({"min_p": 0.3}, [generation.MinPLogitsWarper(0.3)]),
        (
            {"temperature": 1.5, "top_k": 8, "top_p": 0.8, "min_p": 0.1},
            [
                generation.TemperatureLogitsWarper(1.5),
                generation.TopKLogitsWarper(8),
                generation.TopPLogitsWarper(0.8),
                generation.MinPLogitsWarper(0.1),
            ],
        ),
    ],
)
def test_draws_follow_the_distribution_that_transformers_gives(params, warpers):
    logits = torch.randn(1, 12, generator=torch.Generator().manual_seed(1))
    expected = generation.LogitsProcessorList(warpers)(None, logits.clone()).softmax(-1)[0] * 4000
    counts = draw(logits, 4000, **params)
    assert set(counts) == set(expected.nonzero().flatten().tolist())
    chi_squared = sum((counts[token] - expected[token]) ** 2 / expected[token] for token in counts)
    assert chi_squared < 31.3  # 11 degrees of freedom at most, p = 0.001


def test_a_nucleus_wider_than_the_first_guess_is_found():
    logits = torch.linspace(1, 0, 1000)[None]
    kept = generation.TopPLogitsWarper(0.6)(None, logits.clone()).isfinite().sum()
    assert kept - 10 <= max(draw(logits, 2000, top_p=0.6)) < kept


@pytest.mark.parametrize("params", [{"top_p": 0}, {"top_k": 1}, {"min_p": 1}, {"temperature": 1e-30}])
def test_the_extremes_are_greedy(params):
    assert draw(torch.tensor([[0.0, 1.0, 0.5]]), 50, **params) == {1: 50}


def test_a_draw_depends_on_seed_choice_and_position_but_not_on_the_batch():
    def token(*others, **options):
        return sample(torch.zeros(len(others) + 1, 5000), [*others, sequence(**options)])[-1].token_id

    assert token(seed=1) == token(sequence(), sequence(temperature=0), seed=1)
    assert len({token(seed=1), token(seed=2), token(seed=1, choice=1), token(seed=1, output=[3])}) == 4


def test_presence_and_frequency_penalties_count_the_reply_only():
    logits = [0.0, 3.0, 2.0, 1.5]
    assert greedy(logits, prompt=[1], presence_penalty=2) == 1
    assert greedy(logits, output=[1, 1, 1], presence_penalty=0.9) == 1
    assert greedy(logits, output=[1], presence_penalty=1.1) == 2
    assert greedy(logits, output=[1, 1, 1, 2], frequency_penalty=0.6) == 3


def test_the_repetition_penalty_counts_the_prompt_and_pushes_both_signs_down():
    assert greedy([0.0, 3.0, 2.0], prompt=[1, 1], repetition_penalty=1.4) == 1
    assert greedy([0.0, 3.0, 2.0], prompt=[1], repetition_penalty=2) == 2
    assert greedy([-9.0, -1.0, -1.5], prompt=[1], repetition_penalty=2) == 2


def test_min_tokens_holds_back_every_end_token():
    assert greedy([9.0, 8.0, 1.0], min_tokens=1, stop_token_ids=[1]) == 2
    assert greedy([9.0, 8.0, 1.0], min_tokens=1, output=[2]) == 0


def test_logprobs_are_the_models_own_whatever_the_bias():
    logits = torch.tensor([[1.0, 3.0, 2.0]])
    expected = logits.log_softmax(-1)[0].tolist()
    [result] = sample(logits, [sequence(logit_bias={0: 100}, logprobs=2)])
    assert result == (0, expected[0], ((1, expected[1]), (2, expected[2])))


def test_counts_follow_replies_and_drafts_while_sequences_take_turns_in_few_rows():
    def expected(row, tokens):
        row = generation.RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([tokens]), row[None])[0]
        counts = torch.tensor(tokens[2:], dtype=torch.int64).bincount(minlength=20)
        return row - 0.5 * counts.sign() - 0.25 * counts

    chance, sampler = random.Random(0), Sampler(Kernels(), 2, 20, torch.device("cpu"))
    settings = {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.25}
    sequences = [sequence(prompt=[at, 9], **settings) for at in range(3)]
    for _ in range(40):
        for one in (step := chance.sample(sequences, 2)):
            one.tokens += chance.choices(range(20), k=chance.randrange(2))
            one.drafts = [DraftToken(token, 1) for token in chance.choices(range(20), k=chance.randrange(4))]
        before = [one.tokens + one.draft_ids[:count] for one in step for count in range(1 + len(one.drafts))]
        logits = torch.randn(len(before), 20)
        wanted = torch.stack(list(map(expected, logits, before)))
        sampled(logits, step, sampler)
        torch.testing.assert_close(logits, wanted)
