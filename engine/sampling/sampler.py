"""Bias, penalties and the grammar, then temperature, top-k, top-p and min-p, then the draw."""

import torch
from torch import Tensor

from engine.grammar.guide import Guide
from engine.sampling.plan import Distribution
from engine.scheduler.sequence import Sample, Sequence

_GREEDY_BELOW = 1e-5
# Most nuclei lie within this many tokens, which spares sorting the whole vocabulary.
_LIKELY_NUCLEUS = 256


def sample(logits: Tensor, sequences: list[Sequence]) -> list[Sample]:
    """Choose each sequence's next token from its row of float32 `logits`, which is overwritten."""
    # Logprobs describe the model, so they are taken before any setting has its say.
    logprobs = {
        row: logits[row].log_softmax(-1)
        for row, sequence in enumerate(sequences)
        if sequence.plan.params.logprobs is not None
    }
    if guides := [sequence.guide for sequence in sequences if sequence.guide]:
        Guide.catch_up(guides)
    for row, sequence in enumerate(sequences):
        _adjust(logits[row], sequence)

    tokens = logits.argmax(-1)
    drawn = [row for row, one in enumerate(sequences) if one.plan.distribution.temperature >= _GREEDY_BELOW]
    if drawn:
        tokens[drawn] = _draw(logits[drawn], [sequences[row] for row in drawn])

    return [
        _with_logprobs(token, logprobs[row], sequences[row]) if row in logprobs else Sample(token)
        for row, token in enumerate(tokens.tolist())
    ]


def _adjust(logits: Tensor, sequence: Sequence) -> None:
    plan, params = sequence.plan, sequence.plan.params
    if params.logit_bias:
        logits[list(params.logit_bias)] += logits.new_tensor(list(params.logit_bias.values()))
    if (penalty := plan.distribution.repetition_penalty) != 1:
        seen = torch.tensor(sequence.tokens, device=logits.device)
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    if (params.presence_penalty or params.frequency_penalty) and sequence.output_length:
        output = torch.tensor(sequence.tokens[sequence.prompt_length :], device=logits.device)
        repeated, counts = torch.unique(output, return_counts=True)
        logits[repeated] -= params.presence_penalty + params.frequency_penalty * counts
    if sequence.output_length < params.min_tokens:
        logits[[token for token in plan.end_token_ids if 0 <= token < len(logits)]] = -torch.inf
    if (guide := sequence.guide) and not guide.missed and guide.banned is not None:
        logits.masked_fill_(torch.from_numpy(guide.banned).to(logits.device), -torch.inf)


def _draw(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    distributions = [sequence.plan.distribution for sequence in sequences]
    temperatures = logits.new_tensor([[distribution.temperature] for distribution in distributions])
    probabilities = (logits / temperatures).softmax(-1)
    for row, distribution in zip(probabilities, distributions, strict=True):
        if distribution.top_k > 0 or distribution.top_p < 1 or distribution.min_p > 0:
            row.masked_fill_(row < _least_kept(row, distribution), 0)

    cumulative = probabilities.cumsum(-1, dtype=torch.float64)
    noise = cumulative.new_tensor(
        [[one.plan.noise(one.choice, one.output_length, "token")] for one in sequences]
    )
    tokens = torch.searchsorted(cumulative, noise * cumulative[:, -1:], right=True)
    return tokens.squeeze(-1).clamp_(max=logits.shape[-1] - 1)


def _least_kept(probabilities: Tensor, distribution: Distribution) -> Tensor:
    """The smallest probability that passes top-k, top-p and min-p."""
    vocabulary = len(probabilities)
    least = probabilities.max() * distribution.min_p
    if distribution.top_k > 0:
        top = probabilities.topk(min(distribution.top_k, vocabulary)).values
        wanted = top.sum() * distribution.top_p
    elif distribution.top_p < 1:
        top = probabilities.topk(min(_LIKELY_NUCLEUS, vocabulary)).values
        wanted = top.new_tensor(distribution.top_p)
        if top.sum() < wanted:
            top = probabilities.sort(descending=True).values
    else:
        return least
    last = (top.cumsum(0) < wanted).sum().clamp(max=len(top) - 1)
    return torch.maximum(least, top[last])


def _with_logprobs(token: int, logprobs: Tensor, sequence: Sequence) -> Sample:
    top = logprobs.topk(min(sequence.plan.params.logprobs or 0, len(logprobs)))
    return Sample(
        token, logprobs[token].item(), tuple(zip(top.indices.tolist(), top.values.tolist(), strict=True))
    )
