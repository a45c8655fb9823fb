"""Bias, penalties and the grammar, then the kernels' draw. Only a drawn guess waits for the device."""

from collections import Counter

import torch
from torch import Tensor

from engine.grammar.guide import Guide
from engine.kernels.layout import Draw
from engine.kernels.reference import Kernels
from engine.kernels.reference.draw import probabilities
from engine.sampling import rejection
from engine.scheduler.sequence import Chunk, Sample, Sequence
from engine.transfer import download, upload

_GREEDY_BELOW = 1e-5


class Samples:
    """The token after each chunk, from its row of float32 `logits`, which is overwritten."""

    def __init__(self, logits: Tensor, chunks: list[Chunk], kernels: Kernels) -> None:
        self._top_counts = [chunk.sequence.plan.params.logprobs for chunk in chunks]
        # Logprobs describe the model, so they are taken before any setting has its say.
        asked = [count for count in self._top_counts if count is not None]
        logprobs = logits.log_softmax(-1) if asked else None
        if guides := [chunk.sequence.guide for chunk in chunks if chunk.sequence.guide]:
            Guide.catch_up(guides)
        for row, chunk in enumerate(chunks):
            _adjust(logits, row, chunk)
        draws = [_judged_draw(logits, row, chunk) for row, chunk in enumerate(chunks)]
        self.tokens = kernels.draw(logits, upload(draws, torch.float64, logits.device))
        results = [self.tokens]
        if logprobs is not None:
            results += (
                logprobs.gather(1, self.tokens[:, None]),
                *logprobs.topk(min(max(asked), logits.shape[1])),
            )
        self._download = download(results)

    def wait(self) -> list[Sample]:
        return list(map(_sample, self._top_counts, *self._download()))


def _sample(top_count: int | None, token: int, *logprobs: list[float]) -> Sample:
    if top_count is None:
        return Sample(token)
    [own], values, tokens = logprobs
    return Sample(token, own, tuple(zip(map(int, tokens[:top_count]), values, strict=False)))


def draw_for(sequence: Sequence, position: int, purpose: str) -> Draw:
    wanted = sequence.plan.distribution
    if wanted.temperature < _GREEDY_BELOW:
        return Draw(0, 0, 1, 0, 0)
    noise = sequence.plan.noise(sequence.choice, position, purpose)
    return Draw(wanted.temperature, min(wanted.top_k, 2**31), wanted.top_p, wanted.min_p, noise)


def _judged_draw(logits: Tensor, row: int, chunk: Chunk) -> Draw:
    sequence = chunk.sequence
    draw = draw_for(sequence, chunk.output_length, "token")
    if not sequence.drafts or sequence.drafts[0].probabilities is None:
        return draw
    noise = sequence.plan.noise(sequence.choice, chunk.output_length, "verdict")
    logits[row] = rejection.after_judging(sequence.drafts[0], probabilities(logits[row], draw), noise).log()
    return Draw(1, 0, 1, 0, draw.noise)


def _adjust(logits: Tensor, row: int, chunk: Chunk) -> None:
    sequence, device = chunk.sequence, logits.device
    plan, params = sequence.plan, sequence.plan.params
    if params.logit_bias:
        _add(logits[row], params.logit_bias)
    if (penalty := plan.distribution.repetition_penalty) != 1:
        seen = upload(list(set(sequence.tokens)), torch.int64, device)
        before = logits[row].index_select(0, seen)
        logits[row].index_copy_(0, seen, torch.where(before > 0, before / penalty, before * penalty))
    if params.presence_penalty or params.frequency_penalty:
        counts = Counter(sequence.tokens[sequence.prompt_length :]).items()
        _add(logits[row], {one: -params.presence_penalty - params.frequency_penalty * n for one, n in counts})
    if chunk.output_length < params.min_tokens:
        _add(logits[row], {one: -torch.inf for one in plan.end_token_ids if 0 <= one < logits.shape[1]})
    if (guide := sequence.guide) and not guide.missed and guide.banned is not None:
        logits[row].masked_fill_(upload(guide.banned, torch.bool, device), -torch.inf)


def _add(logits: Tensor, amounts: dict[int, float]) -> None:
    tokens = upload(list(amounts), torch.int64, logits.device)
    logits.index_add_(0, tokens, upload(list(amounts.values()), logits.dtype, logits.device))
