"""The log probabilities of tokens that were drawn, and of those that a prompt has."""

import math
from collections.abc import Callable
from itertools import islice

import torch
from torch import Tensor

from saltgate.engine.devices.copies import download, upload
from saltgate.engine.messages import Sample
from saltgate.engine.scheduler.sequence import BROKEN, Sequence, TokenChunk

ROWS_AT_ONCE = 64
"""Of a prompt's logits, each as wide as the vocabulary."""


def reported(logprobs: Tensor, tokens: Tensor, top_count: int) -> list[Tensor]:
    """For each row, the logprob of its token, then the highest logprobs and whose they are."""
    return [logprobs.gather(1, tokens[:, None]), *logprobs.topk(min(top_count, logprobs.shape[1]))]


def sample_of(top_count: int | None, total: float, token: int, *logprobs: list[float]) -> Sample:
    """A sample from one row of what was `reported`. `total` is the sum of its logits."""
    if not math.isfinite(total):
        return BROKEN
    if top_count is None:
        return Sample(token)
    [own], values, tokens = logprobs
    return Sample(token, own, tuple(zip(map(int, tokens[:top_count]), values, strict=False)))


class PromptScores:
    """The logprobs of the token after each `scored` position of the chunks, from its row of `states`."""

    def __init__(self, chunks: list[TokenChunk], states: Tensor, head: Callable[[Tensor], Tensor]) -> None:
        self._counts = {chunk.sequence: len(chunk.scored) for chunk in chunks}
        following = [chunk.sequence.tokens[position + 1] for chunk in chunks for position in chunk.scored]
        tokens = upload(following, torch.int64, states.device)
        top_count = max(chunk.sequence.plan.params.logprobs or 0 for chunk in chunks)
        runs = zip(torch.split(states, ROWS_AT_ONCE), torch.split(tokens, ROWS_AT_ONCE), strict=True)
        parts = [_scored(head(rows), own, top_count) for rows, own in runs]
        self._download = download([torch.cat(column) for column in zip(*parts, strict=True)])

    def wait(self) -> dict[Sequence, list[Sample]]:
        rows = zip(*self._download(), strict=True)
        return {
            sequence: [sample_of(sequence.plan.params.logprobs, *row) for row in islice(rows, count)]
            for sequence, count in self._counts.items()
        }


def _scored(logits: Tensor, tokens: Tensor, top_count: int) -> list[Tensor]:
    return [logits.sum(-1), tokens, *reported(logits.log_softmax(-1), tokens, top_count)]
