"""Applies bias, bans and penalties, then draws from all of a step's rows without waiting for the device."""

import torch
from torch import Tensor

from saltgate.engine.devices.copies import download, upload
from saltgate.engine.kernels.layout import DrawParams
from saltgate.engine.kernels.reference.kernels import Kernels
from saltgate.engine.messages import Sample
from saltgate.engine.sampling import rejection
from saltgate.engine.sampling.logprobs import reported, sample_of
from saltgate.engine.sampling.penalties import TokenCounts
from saltgate.engine.sampling.restrictions import restrict
from saltgate.engine.sampling.rows import LogitRow, rows_of
from saltgate.engine.scheduler.sequence import Sequence

_GREEDY_BELOW = 1e-5


class Draws:
    """The `results` of some rows, as `sample_of` takes them, on their way to the host."""

    def __init__(self, rows: list[LogitRow], results: list[Tensor]) -> None:
        self.tokens = results[1]
        self.last_rows = {row.sequence: index for index, row in enumerate(rows)}
        self._rows = rows
        self._download = download(results)

    def wait(self) -> dict[Sequence, list[Sample]]:
        samples: dict[Sequence, list[Sample]] = {sequence: [] for sequence in self.last_rows}
        for row, *results in zip(self._rows, *self._download(), strict=True):
            samples[row.sequence].append(sample_of(row.sequence.plan.params.logprobs, *results))
        return samples


class Sampler:
    """Draws for up to so many `sequences` at once, which have up to `distinct_tokens` each."""

    last: Draws

    def __init__(self, kernels: Kernels, sequences: int, distinct_tokens: int, device: torch.device) -> None:
        self._kernels = kernels
        self._counts = TokenCounts(kernels, sequences, distinct_tokens, device)

    def draw(self, logits: Tensor, first_rows: dict[Sequence, int]) -> Draws:
        """Draws from each sequence's row of float32 `logits` and its drafts' rows, which it may overwrite.

        The sequences must be in the order of their rows, and the host must have all their tokens.
        """
        rows = rows_of(list(first_rows))
        if len(rows) < logits.shape[0]:
            chosen = [first_rows[row.sequence] + len(row.drafts) for row in rows]
            logits = logits.index_select(0, upload(chosen, torch.int32, logits.device))
        # With no rows, the wait still tells when the step has ended.
        self.last = Draws(rows, self._results(logits, rows) if rows else [logits, logits])
        return self.last

    def warm_up(self, logits: Tensor) -> None:
        """Compiles the kernels, for `logits` as the head gives them and for a choice of their rows."""
        draws = upload([DrawParams(1, 0, 1, 0, 0)] * len(logits), torch.float64, logits.device)
        for one in (logits, logits.new_zeros(logits.shape)):
            self._counts.warm_up(one.zero_())
            self._kernels.probabilities(one, draws)
            self._kernels.draw(one, draws)

    def _results(self, logits: Tensor, rows: list[LogitRow]) -> list[Tensor]:
        # Of the model's own logits, so that no setting can make a reply fail, and so free, at its end.
        totals = logits.sum(-1)
        # Logprobs describe the model, so they are taken before any setting has its say.
        asked = [count for row in rows if (count := row.sequence.plan.params.logprobs) is not None]
        logprobs = logits.log_softmax(-1) if asked else None
        restrict(logits, rows)
        self._counts.penalize(logits, rows)
        draws = [draw_for(row.sequence, row.output_length, "token") for row in rows]
        draws = rejection.verify(logits, rows, draws, self._kernels)
        tokens = self._kernels.draw(logits, upload(draws, torch.float64, logits.device))
        return (
            [totals, tokens]
            if logprobs is None
            else [totals, tokens, *reported(logprobs, tokens, max(asked))]
        )


def draw_for(sequence: Sequence, position: int, purpose: str) -> DrawParams:
    wanted = sequence.plan.distribution
    if wanted.temperature < _GREEDY_BELOW:
        return DrawParams(0, 0, 1, 0, 0)
    noise = sequence.plan.noise(sequence.choice, position, purpose)
    return DrawParams(wanted.temperature, min(wanted.top_k, 2**31), wanted.top_p, wanted.min_p, noise)
