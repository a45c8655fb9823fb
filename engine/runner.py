from collections.abc import Sequence as Items
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.layout import Batch, Draw, KVShape
from engine.models.llama import Llama
from engine.pages import DevicePages
from engine.placement import Placement
from engine.replays import Replays
from engine.sampling.outcome import StepOutcome
from engine.scheduler.sequence import Chunk, Sequence
from engine.transfer import upload, upload_indices


class Span(NamedTuple):
    """A sequence's tokens and blocks, and the part to compute."""

    tokens: list[int]
    blocks: list[int]
    start: int
    stop: int
    last_draw: int | None = None  # its one token is not in `tokens` yet, but this one of the last step's


class ModelRunner:
    """Owns the KV tensors, and runs the scheduler's chunks through the model."""

    def __init__(
        self, model: Llama, placement: Placement, *, block_count: int, block_size: int, vocab_size: int
    ) -> None:
        self.model = model
        self.works_ahead = placement.device.type == "cuda"
        self._device = placement.device
        self._kernels = placement.kernels
        self.block_size = block_size
        self.vocab_size = vocab_size
        shape = KVShape(block_count, model.config.kv_heads, block_size, model.config.head_size)
        self._cache = [
            placement.kernels.allocate_kv(shape, placement.kv_types, placement.device)
            for _ in range(model.config.num_hidden_layers)
        ]
        self.pages = DevicePages(self._cache)
        table_width = min(block_count, self.blocks_for(model.max_length))
        self._replays = Replays(partial(model.forward, cache=self._cache), placement.kernels, table_width)
        self._last_draws = torch.empty(0)
        self._last_rows: dict[Sequence, int] = {}

    def blocks_for(self, token_count: int) -> int:
        return -(-token_count // self.block_size)

    @torch.inference_mode()
    def start(self, chunks: list[Chunk]) -> StepOutcome:
        spans = list(map(self._span, chunks))
        counts = [chunk.yields_token + len(chunk.sequence.drafts) for chunk in chunks]
        states = self._last_states(spans, counts)
        yielding = [chunk for chunk in chunks if chunk.yields_token]
        outcome = StepOutcome(yielding, states, self._logits(states) if yielding else states, self._kernels)
        if outcome.first:
            self._last_draws = outcome.first.tokens
            self._last_rows = {chunk.sequence: row for row, chunk in enumerate(yielding)}
        return outcome

    @torch.inference_mode()
    def next_logits(self, spans: list[Span]) -> Tensor:
        """After each span, without a scheduler."""
        return self._logits(self._last_states(spans, [1] * len(spans)))

    def continuations(self, spans: list[Span], draws: list[Draw]) -> list[int]:
        return self._kernels.draw(
            self.next_logits(spans), upload(draws, torch.float64, self._device)
        ).tolist()

    @torch.inference_mode()
    def read_alone(self, tokens: list[int], chunk_size: int = 256) -> Tensor:
        """Each token's final hidden state. It overwrites the cache, so it is not for a serving engine."""
        blocks = list(range(self.blocks_for(len(tokens))))[::-1]  # any order will do
        spans = (
            Span(tokens, blocks, at, min(at + chunk_size, len(tokens)))
            for at in range(0, len(tokens), chunk_size)
        )
        return torch.cat([self.states([span]).clone() for span in spans])

    def states(self, spans: Items[Span]) -> Tensor:
        """The final hidden state of every token in the spans. It holds until the next call."""
        token_ids: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        tables: list[int] = []
        unknown: dict[int, int] = {}
        query_starts = [0]
        size, width = self.block_size, max(len(span.blocks) for span in spans)
        for tokens, blocks, start, stop, last_draw in spans:
            if last_draw is not None:
                unknown[len(token_ids)] = last_draw
            token_ids += tokens[start:stop] or [0]
            positions += range(start, stop)
            slots += [blocks[at // size] * size + at % size for at in range(start, stop)]
            query_starts.append(len(token_ids))
            tables += blocks
            tables += [0] * (width - len(blocks))
        lengths = [span.stop for span in spans]
        ids, places, draws, *indices = upload_indices(
            [token_ids, [*unknown], [*unknown.values()], positions, slots, query_starts, lengths, tables],
            self._device,
        )
        if unknown:
            ids[places] = self._last_draws.index_select(0, draws)
        indices[-1] = indices[-1].view(-1, width)
        return self._replays(self.model.embed(ids), Batch(*indices))

    def _span(self, chunk: Chunk) -> Span:
        sequence, start, stop = chunk
        if drafts := [guess.token_id for guess in sequence.drafts]:
            return Span(sequence.tokens + drafts, sequence.blocks, start, stop + len(drafts))
        last_draw = self._last_rows[sequence] if stop > len(sequence.tokens) else None
        return Span(sequence.tokens, sequence.blocks, start, stop, last_draw)

    def _last_states(self, spans: list[Span], counts: list[int]) -> Tensor:
        """Of so many tokens at the end of each span."""
        if len(hidden := self.states(spans)) == sum(counts):
            return hidden
        stops = accumulate(span.stop - span.start for span in spans)
        rows = [row for stop, count in zip(stops, counts, strict=True) for row in range(stop - count, stop)]
        return hidden.index_select(0, upload(rows, torch.int32, self._device))

    def _logits(self, states: Tensor) -> Tensor:
        # A model's vocabulary may be padded past its tokenizer's, with ids that spell nothing.
        return self.model.logits(states)[:, : self.vocab_size]
