"""Drafts from a small model with the same tokenizer.

Its KV cache has the same blocks as the large model's, so a cached prefix serves both. It reads a sequence
only once drafts are wanted, so it costs nothing while the engine is busy.
"""

from dataclasses import dataclass, field
from itertools import takewhile
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from saltgate.engine.kernels.reference.draw import probabilities, token_at
from saltgate.engine.runtime.runner import ModelRunner
from saltgate.engine.runtime.spans import TokenSpan
from saltgate.engine.sampling.sampler import draw_for
from saltgate.engine.scheduler.sequence import DraftToken, Sequence
from saltgate.engine.speculation.drafter import Drafter

_MOST_TO_READ = 256  # tokens in one round
_OVERHEAD = 1.25  # a small model runs less efficiently than its size suggests
_LIKELY_GAIN = 0.3  # of a step, for each token
_TRUSTED_TOKENS = 16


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
        self.cost = relative_size * _OVERHEAD
        self._runner = runner
        self._free_rows = free_rows
        self._progress: WeakKeyDictionary[Sequence, _Progress] = WeakKeyDictionary()
        self._contents: dict[int, bytes] = {}  # the hash of each block that is whole in this model's cache

    @torch.inference_mode()
    def propose(self, sequences: list[Sequence], spare_rows: float) -> list[DraftToken | None]:
        room = min(_MOST_TO_READ, int(spare_rows / self.cost))
        spans: dict[Sequence, TokenSpan] = {}
        for sequence in sequences:
            if span := self._next_span(sequence, max(room, 2)):
                spans[sequence], room = span, room - (span.stop - span.start)
        if not spans:
            return [None] * len(sequences)
        rows = dict(zip(spans, self._runner.next_logits(list(spans.values())), strict=True))
        for sequence, span in spans.items():
            self._note(sequence, span)
        ready = {
            one: _propose(one, rows[one]) for one, span in spans.items() if span.stop == len(span.tokens)
        }
        return [ready.get(sequence) for sequence in sequences]

    def _next_span(self, sequence: Sequence, most: int) -> TokenSpan | None:
        tokens = sequence.tokens + [draft.token_id for draft in sequence.drafts]
        progress = self._progress.get(sequence)
        if progress is None or progress.blocks is not sequence.blocks:  # it is new, or was preempted
            progress = self._progress[sequence] = _Progress(sequence.blocks, self._cached_tokens(sequence))
        pairs = zip(progress.drafted, tokens[progress.read :], strict=False)
        accepted = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        start = min(progress.read + accepted, len(tokens) - 1)
        # A reply that has gone on for long is likely to go on, and so to repay the reading of a long prompt.
        repaying = min(sequence.tokens_left, sequence.output_length + _TRUSTED_TOKENS)
        is_worthwhile = (len(tokens) - start) * self.cost < repaying * self._free_rows * _LIKELY_GAIN
        if not is_worthwhile or len(tokens) > self._runner.model.max_length:
            return None
        return TokenSpan(tokens, sequence.blocks, start, min(len(tokens), start + most))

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
        progress.drafted = span.tokens[progress.read : span.stop]
        for block in span.blocks[first : self._runner.blocks_for(span.stop)]:
            self._contents.pop(block, None)
        hashes = sequence.hashes.blocks(sequence.tokens, first, progress.read // size)
        self._contents.update(zip(span.blocks[first:], hashes, strict=False))


def _propose(sequence: Sequence, logits: Tensor) -> DraftToken | None:
    """Drafts a token. Its confidence ignores which was drawn, or leaving it out would bias the reply."""
    draw = draw_for(sequence, sequence.output_length + len(sequence.drafts), "draft")
    likeliest, token = logits.softmax(0).max(0)
    if likeliest.isnan():  # the draft model is broken, which need not stop the reply
        return None
    confidence = 0.35 + 0.63 * float(likeliest)
    # Checking a drawn draft takes noise of its own, and a seed must give one reply whatever is drafted.
    if not draw.temperature or sequence.plan.params.seed is not None:
        return DraftToken(int(token), confidence)
    chances = probabilities(logits, draw)
    return DraftToken(int(token_at(chances, draw.noise)), confidence, chances)
