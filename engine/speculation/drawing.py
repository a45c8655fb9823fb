"""From a drafter's logits to its drafts."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from saltgate.engine.devices.copies import download, upload
from saltgate.engine.kernels.layout import DrawParams
from saltgate.engine.kernels.reference.kernels import Kernels
from saltgate.engine.sampling.sampler import draw_for
from saltgate.engine.scheduler.sequence import DraftToken, Sequence


class DraftSampler:
    """Draws among the first `vocab_size` tokens. With `token_ids`, there are logits only for those.

    `confidence` takes the likeliest token's probability, and whether the draft is drawn at random. It is not
    told which token was drawn, or leaving the draft out would bias the reply.
    """

    def __init__(
        self,
        kernels: Kernels,
        confidence: Callable[[float, bool], float],
        vocab_size: int,
        token_ids: Tensor | None = None,
    ) -> None:
        self._kernels = kernels
        self._confidence = confidence
        self._vocab_size = vocab_size
        self._token_ids = token_ids
        self._spelled: Tensor | None = None  # the logits of tokens that are not padding, if any are
        if token_ids is not None and (token_ids >= vocab_size).any():
            self._spelled = (token_ids < vocab_size).nonzero().flatten()
            self._token_ids = token_ids[self._spelled]

    def draw(self, logits: Tensor, rows: dict[Sequence, int]) -> dict[Sequence, DraftToken]:
        """Drafts from each sequence's row, with one wait for all."""
        if self._token_ids is None:
            logits = logits[:, : self._vocab_size]
        elif self._spelled is not None:
            logits = logits.index_select(1, self._spelled)
        kernels, device = self._kernels, logits.device
        peaks, tokens = logits.softmax(1).max(1)
        draws = {row: draw for sequence, row in rows.items() if (draw := _draw_for_draft(sequence))}
        chances: dict[int, Tensor] = {}
        if draws:
            drawn = upload(list(draws), torch.int64, device)
            settings = upload(list(draws.values()), torch.float64, device)
            weights = kernels.probabilities(logits.index_select(0, drawn), settings)
            plain = upload(
                [DrawParams(1, 0, 1, 0, one.noise) for one in draws.values()], torch.float64, device
            )
            tokens.index_copy_(0, drawn, kernels.draw(weights.log(), plain).long())
            chances = dict(zip(draws, self._of_every_token(weights), strict=True))
        if self._token_ids is not None:
            tokens = self._token_ids.index_select(0, tokens)
        likeliest, token_ids = download([peaks, tokens])()
        return {
            sequence: DraftToken(
                token_ids[row], self._confidence(likeliest[row], row in draws), chances.get(row)
            )
            for sequence, row in rows.items()
            if not math.isnan(likeliest[row])  # the drafter is broken, which need not stop the reply
        }

    def _of_every_token(self, weights: Tensor) -> Tensor:
        if self._token_ids is None:
            return weights
        return weights.new_zeros(len(weights), self._vocab_size).index_add_(1, self._token_ids, weights)


def _draw_for_draft(sequence: Sequence) -> DrawParams | None:
    """How to draw its next draft, unless that is the likeliest token."""
    draw = draw_for(sequence, sequence.output_length + len(sequence.drafts), "draft")
    # Checking a drawn draft takes noise of its own, and a seed must give one reply whatever is drafted.
    return draw if draw.temperature and sequence.plan.params.seed is None else None
