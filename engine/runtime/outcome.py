"""A step on the device, from its logits to its samples."""

from collections.abc import Callable
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from saltgate.engine.messages import Sample
from saltgate.engine.sampling.logprobs import PromptScores
from saltgate.engine.sampling.sampler import Draws, Sampler
from saltgate.engine.scheduler.sequence import Sequence, TokenChunk


class StepOutcome:
    """Samples from `logits`, which have a row for each chunk and then one for each draft."""

    _draws: Draws

    def __init__(
        self,
        chunks: list[TokenChunk],
        logits: Tensor,
        sampler: Sampler,
        scores: PromptScores | None,
    ) -> None:
        rows = accumulate((1 + len(chunk.sequence.drafts) for chunk in chunks), initial=0)
        self._offsets = {chunk.sequence: row - chunk.stop for chunk, row in zip(chunks, rows, strict=False)}
        self._logits = logits
        self._sampler = sampler
        self._scores = scores

    @torch.inference_mode()
    def draw(self, chunks: list[TokenChunk]) -> None:
        self._draws = self._sampler.draw(self._logits, {one.sequence: self._row(one) for one in chunks})

    def samples(self) -> dict[Sequence, list[Sample]]:
        return self._draws.wait()

    def prompt_samples(self) -> dict[Sequence, list[Sample]]:
        return self._scores.wait() if self._scores else {}

    def _row(self, chunk: TokenChunk) -> int:
        return self._offsets[chunk.sequence] + chunk.stop


class LaterOutcome:
    """The outcome of a step that is still in a pipeline's earlier stages. Its draw calls `finish`."""

    def __init__(self, finish: Callable[[], StepOutcome]) -> None:
        self._finish = finish

    @cached_property
    def _outcome(self) -> StepOutcome:
        return self._finish()

    def draw(self, chunks: list[TokenChunk]) -> None:
        self._outcome.draw(chunks)

    def samples(self) -> dict[Sequence, list[Sample]]:
        return self._outcome.samples()

    def prompt_samples(self) -> dict[Sequence, list[Sample]]:
        return self._outcome.prompt_samples()
