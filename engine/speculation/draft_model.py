"""Drafts from a small model with the same tokenizer.

Its KV cache has the same blocks as the large model's, so a cached prefix serves both. It reads a sequence
only once drafts are wanted, so it costs nothing while the engine is busy.
"""

from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq
from weakref import WeakKeyDictionary

import torch

from saltgate.engine.runtime.runner import ModelRunner
from saltgate.engine.runtime.spans import TokenSpan
from saltgate.engine.scheduler.sequence import DraftToken, Sequence
from saltgate.engine.speculation.drafter import Drafter
from saltgate.engine.speculation.drawing import DraftSampler
from saltgate.engine.speculation.reading import MOST_TO_READ, OVERHEAD, repays


@dataclass
class _Progress:
    """How far the draft model is in a sequence's `blocks`: `read` tokens have KV, then the `drafted`."""

    blocks: list[int]
    read: int
    drafted: list[int] = field(default_factory=list)


class ModelDrafter(Drafter):
    usual_confidence = 0.7

    def __init__(self, name: str, runner: ModelRunner, *, relative_size: float, free_rows: float) -> None:
        self.description = f"speculation with {name}"
        self.cost = relative_size * OVERHEAD
        self._runner = runner
        self._sampler = DraftSampler(runner.kernels, _confidence, runner.vocab_size)
        self._free_rows = free_rows
        self._progress: WeakKeyDictionary[Sequence, _Progress] = WeakKeyDictionary()
        self._contents: dict[int, bytes] = {}  # the hash of each block that is whole in this model's cache

    @torch.inference_mode()
    def propose(self, sequences: list[Sequence], spare_rows: float) -> list[DraftToken | None]:
        room = min(MOST_TO_READ, int(spare_rows / self.cost))
        spans: dict[Sequence, TokenSpan] = {}
        for sequence in sequences:
            if span := self._next_span(sequence, max(room, 2)):
                spans[sequence], room = span, room - (span.stop - span.start)
        if not spans:
            return [None] * len(sequences)
        logits = self._runner.next_logits(list(spans.values()))
        for sequence, span in spans.items():
            self._note(sequence, span)
        ready = {one: row for row, (one, span) in enumerate(spans.items()) if span.stop == _length(one)}
        drafts = self._sampler.draw(logits, ready) if ready else {}
        return [drafts.get(sequence) for sequence in sequences]

    def can_draft(self, sequence: Sequence) -> bool:
        return self._next_span(sequence, 1) is not None

    def _next_span(self, sequence: Sequence, most: int) -> TokenSpan | None:
        span, length = (
            TokenSpan(sequence.tokens, sequence.blocks, 0, 0, drafts=sequence.draft_ids),
            _length(sequence),
        )
        progress = self._progress.get(sequence)
        if progress is None or progress.blocks is not sequence.blocks:  # it is new, or was preempted
            progress = self._progress[sequence] = _Progress(sequence.blocks, self._cached_tokens(sequence))
        actual = span.between(progress.read, progress.read + len(progress.drafted))
        accepted = len(list(takewhile(bool, map(eq, progress.drafted, actual))))
        start = min(progress.read + accepted, length - 1)
        is_worthwhile = repays(sequence, (length - start) * self.cost, self._free_rows)
        if not is_worthwhile or length > self._runner.model.max_length:
            return None
        return span._replace(start=start, stop=min(length, start + most))

    def _cached_tokens(self, sequence: Sequence) -> int:
        size = self._runner.block_size
        hashes = sequence.hashes.blocks(sequence.tokens, 0, len(sequence.tokens) // size)
        whole = (
            self._contents.get(block) == one for block, one in zip(sequence.blocks, hashes, strict=False)
        )
        return len(list(takewhile(bool, whole))) * size

    def _note(self, sequence: Sequence, span: TokenSpan) -> None:
        size, progress = self._runner.block_size, self._progress[sequence]
        first, progress.read = min(progress.read, span.start) // size, min(span.stop, len(sequence.tokens))
        progress.drafted = span.between(progress.read, span.stop)
        for block in span.blocks[first : self._runner.blocks_for(span.stop)]:
            self._contents.pop(block, None)
        hashes = sequence.hashes.blocks(sequence.tokens, first, progress.read // size)
        self._contents.update(zip(span.blocks[first:], hashes, strict=False))


def _length(sequence: Sequence) -> int:
    return len(sequence.tokens) + len(sequence.drafts)


def _confidence(peak: float, _is_drawn: bool) -> float:
    return 0.35 + 0.63 * peak
