"""Applies bias, penalties and bans, then draws. Only a drawn draft makes it wait for the device."""

from collections import Counter
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from saltgate.engine.devices.copies import download, upload
from saltgate.engine.grammar.matcher import Banned, GrammarMatcher
from saltgate.engine.kernels.layout import DrawParams
from saltgate.engine.kernels.reference.draw import probabilities
from saltgate.engine.kernels.reference.kernels import Kernels
from saltgate.engine.messages import Sample
from saltgate.engine.sampling import rejection
from saltgate.engine.sampling.logprobs import PromptScores, reported, sample_of
from saltgate.engine.scheduler.sequence import Sequence, TokenChunk

_GREEDY_BELOW = 1e-5


class Samples:
    """The token after each chunk, from its row of float32 `logits`, which is overwritten."""

    def __init__(self, logits: Tensor, chunks: list[TokenChunk], kernels: Kernels) -> None:
        self._top_counts = [chunk.sequence.plan.params.logprobs for chunk in chunks]
        # Of the model's own logits, so that no setting can make a reply fail, and so free, at its end.
        totals = logits.sum(-1)
        # Logprobs describe the model, so they are taken before any setting has its say.
        asked = [count for count in self._top_counts if count is not None]
        logprobs = logits.log_softmax(-1) if asked else None
        if matchers := [chunk.sequence.matcher for chunk in chunks if chunk.sequence.matcher]:
            GrammarMatcher.wait_for_masks(matchers)
        for row, chunk in enumerate(chunks):
            _adjust(logits, row, chunk)
            _restrict(logits, row, chunk)
        draws = [_verified_draw(logits, row, chunk) for row, chunk in enumerate(chunks)]
        self.tokens = kernels.draw(logits, upload(draws, torch.float64, logits.device))
        results = [totals, self.tokens]
        if logprobs is not None:
            results += reported(logprobs, self.tokens, max(asked))
        self._download = download(results)

    def wait(self) -> list[Sample]:
        return list(map(sample_of, self._top_counts, *self._download()))


def draw_for(sequence: Sequence, position: int, purpose: str) -> DrawParams:
    wanted = sequence.plan.distribution
    if wanted.temperature < _GREEDY_BELOW:
        return DrawParams(0, 0, 1, 0, 0)
    noise = sequence.plan.noise(sequence.choice, position, purpose)
    return DrawParams(wanted.temperature, min(wanted.top_k, 2**31), wanted.top_p, wanted.min_p, noise)


def _verified_draw(logits: Tensor, row: int, chunk: TokenChunk) -> DrawParams:
    sequence = chunk.sequence
    draw = draw_for(sequence, chunk.output_length, "token")
    if not sequence.drafts or sequence.drafts[0].probabilities is None:
        return draw
    noise = sequence.plan.noise(sequence.choice, chunk.output_length, "verdict")
    wanted = probabilities(logits[row], draw)
    logits[row] = rejection.rejection_weights(sequence.drafts[0], wanted, noise).log()
    return DrawParams(1, 0, 1, 0, draw.noise)


def _adjust(logits: Tensor, row: int, chunk: TokenChunk) -> None:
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
        presence, frequency = params.presence_penalty or 0, params.frequency_penalty or 0
        _add(logits[row], {one: -presence - frequency * count for one, count in counts})


def _restrict(logits: Tensor, row: int, chunk: TokenChunk) -> None:
    """Rules tokens out, but never all: the grammar outranks the end of reasoning, and both outrank bans."""
    sequence, matcher = chunk.sequence, chunk.sequence.matcher
    mask = matcher.banned if matcher and not matcher.missed else None
    forced = sequence.reasoning.forced_after(sequence.tokens) if sequence.reasoning else None
    if forced is not None and _allowed_among([forced], mask, logits.shape[1]):
        logits[row].fill_(-torch.inf)[forced].zero_()
        return
    if mask is not None:
        logits[row].masked_fill_(upload(mask, torch.bool, logits.device), -torch.inf)
    if banned := _banned(chunk):
        size = logits.shape[1]
        banned = _allowed_among(banned, mask, size)
        if len(banned) < size - (0 if mask is None else np.count_nonzero(mask)):
            logits[row].index_fill_(0, upload(banned, torch.int64, logits.device), -torch.inf)


def _banned(chunk: TokenChunk) -> list[int]:
    sequence, plan = chunk.sequence, chunk.sequence.plan
    ends = list(plan.end_token_ids) if chunk.output_length < plan.params.min_tokens else []
    words = sequence.bad_words
    return ends + words.banned_after(sequence.tokens, sequence.prompt_length) if words else ends


def _allowed_among(tokens: list[int], mask: Banned | None, vocab_size: int) -> list[int]:
    return [one for one in set(tokens) if 0 <= one < vocab_size and (mask is None or not mask[one])]


def _add(logits: Tensor, amounts: dict[int, float]) -> None:
    tokens = upload(list(amounts), torch.int64, logits.device)
    logits.index_add_(0, tokens, upload(list(amounts.values()), logits.dtype, logits.device))


class StepOutcome:
    """Samples from `states` and `logits`, which have a row for each chunk and then one for each draft."""

    def __init__(
        self,
        chunks: list[TokenChunk],
        states: Tensor,
        logits: Tensor,
        kernels: Kernels,
        scores: PromptScores | None,
    ) -> None:
        rows = accumulate((1 + len(chunk.sequence.drafts) for chunk in chunks), initial=0)
        self._offsets = {chunk.sequence: row - chunk.stop for chunk, row in zip(chunks, rows, strict=False)}
        self._states = states
        self._logits = logits
        self._kernels = kernels
        self._scores = scores
        self.first = self._draw(chunks) if chunks else None

    def samples(self) -> list[Sample]:
        return self.first.wait() if self.first else []

    def prompt_samples(self) -> dict[Sequence, list[Sample]]:
        return self._scores.wait() if self._scores else {}

    @torch.inference_mode()
    def samples_after(self, accepted: list[TokenChunk]) -> list[Sample]:
        return self._draw(accepted).wait()

    def state(self, chunk: TokenChunk) -> Tensor:
        return self._states[self._row(chunk)].clone()

    def _row(self, chunk: TokenChunk) -> int:
        return self._offsets[chunk.sequence] + chunk.stop

    def _draw(self, chunks: list[TokenChunk]) -> Samples:
        logits = self._logits
        if len(chunks) < len(logits):
            logits = logits.index_select(0, upload(list(map(self._row, chunks)), torch.int32, logits.device))
        return Samples(logits, chunks, self._kernels)
