from itertools import accumulate

import torch
from torch import Tensor

from engine.kernels.reference import Kernels
from engine.sampling.sampler import Samples
from engine.scheduler.sequence import Chunk, Sample
from engine.transfer import upload


class StepOutcome:
    """`states` and `logits` have a row for each of the `chunks`, followed by one for each of its drafts."""

    def __init__(self, chunks: list[Chunk], states: Tensor, logits: Tensor, kernels: Kernels) -> None:
        rows = accumulate((1 + len(chunk.sequence.drafts) for chunk in chunks), initial=0)
        self._offsets = {chunk.sequence: row - chunk.stop for chunk, row in zip(chunks, rows, strict=False)}
        self._states = states
        self._logits = logits
        self._kernels = kernels
        self.first = self._draw(chunks) if chunks else None

    def samples(self) -> list[Sample]:
        return self.first.wait() if self.first else []

    @torch.inference_mode()
    def samples_after(self, accepted: list[Chunk]) -> list[Sample]:
        return self._draw(accepted).wait()

    def state(self, chunk: Chunk) -> Tensor:
        return self._states[self._row(chunk)].clone()

    def _row(self, chunk: Chunk) -> int:
        return self._offsets[chunk.sequence] + chunk.stop

    def _draw(self, chunks: list[Chunk]) -> Samples:
        logits = self._logits
        if len(chunks) < len(logits):
            logits = logits.index_select(0, upload(list(map(self._row, chunks)), torch.int32, logits.device))
        return Samples(logits, chunks, self._kernels)
