"""Drafts from a head that reads the target's hidden states.

Its states and KV lie in the target's blocks, so they are shared as a cached prefix is, and within one salt
only. They never leave the device, so stored pages are the same with a head and without. Each step only stores
its states. The head reads them once drafts are wanted, so it costs little while the engine is busy.

The last row of a block is made from the token after that block. Sequences that part there share the row of
the one that began last, which can cost a draft but never changes a reply.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from saltgate.engine.runtime.head_runner import HeadRunner
from saltgate.engine.runtime.runner import ModelRunner
from saltgate.engine.runtime.spans import TokenSpan
from saltgate.engine.scheduler.sequence import DraftToken, Sequence
from saltgate.engine.speculation.drafter import Drafter
from saltgate.engine.speculation.drawing import DraftSampler
from saltgate.engine.speculation.reading import MOST_TO_READ, OVERHEAD, repays


@dataclass
class _Progress:
    """How far the head is in a sequence's `blocks`."""

    blocks: list[int]
    read: int  # the rows whose KV is from the target's states
    drafted: tuple[int, int] = (0, 0)  # the sequence's tokens at its last draft, and that draft's number


class HeadDrafter(Drafter):
    def __init__(self, description: str, runner: HeadRunner, target: ModelRunner, free_rows: float) -> None:
        plan, whole = runner.head.plan, target.model.plan.active_weights
        self.description = description
        self.usual_confidence = runner.head.usual_confidence
        self.cost = OVERHEAD * plan.active_weights / whole
        self._reading_share = 1 - plan.vocab_size * plan.hidden_size / plan.active_weights  # needs no logits
        self._runner = runner
        self._sampler = DraftSampler(runner.kernels, _confidence, target.vocab_size, runner.head.token_ids)
        self._free_rows = free_rows
        self._progress: WeakKeyDictionary[Sequence, _Progress] = WeakKeyDictionary()
        self._read_blocks: set[int] = set()
        self._loaded_blocks: set[int] = set()  # whose states are still those of their earlier contents

    def computed(self, spans: list[TokenSpan], outputs: Tensor) -> None:
        """Takes the target's `outputs` for a step."""
        self._runner.keep(spans, outputs)
        size = self._runner.block_size
        blocks = [one for span in spans for one in span.blocks[span.start // size : -(-span.stop // size)]]
        self._read_blocks.difference_update(blocks)
        self._loaded_blocks.difference_update(blocks)

    def loaded(self, blocks: Iterable[int]) -> None:
        self._loaded_blocks.update(own := list(blocks))
        self._read_blocks.difference_update(own)

    def can_draft(self, sequence: Sequence) -> bool:
        return self._next_span(sequence, 1) is not None

    @torch.inference_mode()
    def propose(self, sequences: list[Sequence], spare_rows: float) -> list[DraftToken | None]:
        room = int(min(MOST_TO_READ, spare_rows / (self.cost * self._reading_share)))
        spans: dict[Sequence, TokenSpan] = {}
        for sequence in sequences:
            if span := self._next_span(sequence, max(room, 2)):
                spans[sequence], room = span, room - (span.stop - span.start)
        # Those that reach their last token go first, so that their results are the first rows.
        ready = {one: span for one, span in spans.items() if span.stop == _rows(one)}
        results = self._read(ready | spans) if spans else None
        if results is None or not ready:
            return [None] * len(sequences)
        logits = self._runner.predict(list(ready.values()), results[: len(ready)])
        for sequence in ready:
            self._progress[sequence].drafted = len(sequence.tokens), len(sequence.drafts) + 1
        drafts = self._sampler.draw(logits, {one: row for row, one in enumerate(ready)})
        return [drafts.get(sequence) for sequence in sequences]

    def _next_span(self, sequence: Sequence, most: int) -> TokenSpan | None:
        """The rows to compute next. The first draft of a step takes those of the accepted tokens along."""
        if sequence.computed < len(sequence.tokens) - 1:
            return None  # it was preempted, and the target is yet to catch up
        progress, stop = self._progress_of(sequence), _rows(sequence)
        start = stop - 1 if sequence.drafts else min(progress.read, stop - 1)
        if sequence.drafts and progress.drafted != (len(sequence.tokens), len(sequence.drafts)):
            return None  # it was not asked for the draft before, so it lacks that one's state
        if not repays(sequence, (stop - start) * self.cost * self._reading_share, self._free_rows):
            return None
        stop = min(stop, start + most)
        return TokenSpan(sequence.tokens, sequence.blocks, start, stop, drafts=sequence.draft_ids)

    def _progress_of(self, sequence: Sequence) -> _Progress:
        progress = self._progress.get(sequence)
        if progress is None or progress.blocks is not sequence.blocks:  # it is new, or was preempted
            size = self._runner.block_size
            whole = takewhile(self._read_blocks.__contains__, sequence.blocks[: sequence.computed // size])
            read = max(0, len(list(whole)) * size - 1)
            progress = self._progress[sequence] = _Progress(sequence.blocks, read)
        return progress

    def _read(self, spans: dict[Sequence, TokenSpan]) -> Tensor:
        size = self._runner.block_size
        for sequence, span in spans.items():
            if sequence.drafts:
                continue
            blocks = span.blocks[span.start // size : -(-span.stop // size)]
            if stale := [one for one in blocks if one in self._loaded_blocks]:
                self._runner.clear(stale)
                self._loaded_blocks.difference_update(stale)
            self._read_blocks.update(span.blocks[span.start // size : span.stop // size])
            self._progress[sequence].read = span.stop
        return self._runner.read(list(spans.values()))


def _rows(sequence: Sequence) -> int:
    """The head has a row for each token and draft but the first."""
    return len(sequence.tokens) + len(sequence.drafts) - 1


def _confidence(peak: float, is_drawn: bool) -> float:
    # A head learns the target's distribution, so its peak is about the chance that the target would draw that
    # token. The target's likeliest is that token more often, and a drawn draft need not be the likeliest.
    return 0.3 + 0.6 * peak if is_drawn else 0.1 + 0.88 * peak
