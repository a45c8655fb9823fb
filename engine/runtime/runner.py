"""Runs one rank's model on its device."""

from collections.abc import Callable, Mapping
from collections.abc import Sequence as Items
from functools import cached_property, partial
from itertools import accumulate
from typing import Protocol

import torch
from torch import Tensor

from saltgate.engine.cache.kinds import CacheKind
from saltgate.engine.devices.copies import upload, upload_indices
from saltgate.engine.devices.placement import Placement
from saltgate.engine.kernels.layout import DrawParams
from saltgate.engine.models.decoder import Decoder
from saltgate.engine.models.layers.base import LayerCache
from saltgate.engine.runtime.block_tables import BlockTables, TableTracker
from saltgate.engine.runtime.graph_runner import GraphRunner
from saltgate.engine.runtime.image_inputs import ImageRows, image_rows, position_lists, with_images
from saltgate.engine.runtime.outcome import LaterOutcome, StepOutcome
from saltgate.engine.runtime.pages import DevicePages, PageBytes
from saltgate.engine.runtime.shapes import StepShape
from saltgate.engine.runtime.spans import StepIndices, TokenSpan, batches_of, filled, index_lists
from saltgate.engine.sampling.logprobs import ROWS_AT_ONCE, PromptScores
from saltgate.engine.sampling.sampler import Sampler
from saltgate.engine.scheduler.sequence import TokenChunk


class Pipeline(Protocol):
    """The stages before this one."""

    slowest_seconds: float
    waited_seconds: float

    def send(
        self, embeddings: Tensor, indices: StepIndices, then: Callable[[Tensor], Tensor]
    ) -> Callable[[], Tensor]:
        """Starts a step. Calling the result waits for their activations, and passes those to `then`."""


class ModelRunner:
    """Owns the caches' tensors, and runs the scheduler's chunks through the model."""

    earlier_stages: Pipeline | None = None
    on_states: Callable[[list[TokenSpan], Tensor], None] | None = None  # is shown each step's `states`

    def __init__(
        self,
        model: Decoder,
        placement: Placement,
        page_counts: Mapping[CacheKind, int],
        block_size: int,
        vocab_size: int,
        most_sequences: int,
    ) -> None:
        self.model = model
        self.works_ahead = placement.device.type == "cuda"
        self._device = placement.device
        self.kernels = placement.kernels
        self.block_size = block_size
        self.vocab_size = vocab_size
        self._kinds = kinds = model.plan.cache_kinds
        caches = [spec.allocate(page_counts[spec.kind], block_size, placement) for spec in model.cache_specs]
        declared = list(zip(model.cache_specs, caches, strict=True))
        self.pages: list[PageBytes] = [
            self._pages_of(kind, [cache for spec, cache in declared if spec.kind == kind], page_counts[kind])
            for kind in kinds
        ]
        table_width = min(page_counts["full"], self.blocks_for(model.max_length))
        self._slot_blocks = min(table_width, page_counts.get("window", table_width))
        self._vision = vision = model.plan.vision
        self._most_sequences = most_sequences
        self._block_kinds = [kind for kind in kinds if kind != "state"]
        sizes = len(self._block_kinds), most_sequences, table_width
        self._tracker, self._tables = TableTracker(*sizes), BlockTables(*sizes, self._device)
        has_grid = bool(vision and vision.has_grid_positions)
        batches = partial(batches_of, kinds=kinds, tables=self._tables.of_step, has_grid_positions=has_grid)
        self._graphs = GraphRunner(
            partial(model.forward, caches=caches), batches, self.kernels, most_sequences
        )

    @cached_property
    def _sampler(self) -> Sampler:
        """Made on first use, since a draft model's runner and the other ranks' need none."""
        distinct_tokens = min(self.vocab_size, self.model.max_length)
        return Sampler(self.kernels, self._most_sequences, distinct_tokens, self._device)

    def blocks_for(self, token_count: int) -> int:
        return -(-token_count // self.block_size)

    def span_at(self, slot: int, tokens: list[int], start: int, stop: int) -> TokenSpan:
        """A span for use without a scheduler. Each `slot` has pages for the model's whole length."""
        assert self.blocks_for(stop) <= self._slot_blocks
        last = (slot + 1) * self._slot_blocks - 1
        blocks = list(range(last, last - self.blocks_for(stop), -1))  # any order will do
        return TokenSpan(tokens, blocks, start, stop, states={start: slot, stop: slot})

    @torch.inference_mode()
    def record_steps(self, token_budget: int) -> None:
        """Records each padded shape on every rank, from a step that is all padding and writes no cache."""
        for shape in self._graphs.shapes_to_record(token_budget):
            hidden = self._compute([], [], shape, is_recorded=True)()
            if shape.tokens <= max(self._most_sequences, 2 * ROWS_AT_ONCE):
                self._logits(self._final(hidden).contiguous())  # to compile the head for so many rows

    @torch.inference_mode()
    def warm_up_sampler(self) -> None:
        embedding = self.model.embed(upload([0], torch.int32, self._device))
        self._sampler.warm_up(self._logits(embedding[:, : self.model.plan.hidden_size]))

    @torch.inference_mode()
    def start(self, chunks: list[TokenChunk]) -> StepOutcome | LaterOutcome:
        spans = list(map(self._span, chunks))
        finish = partial(self._outcome, chunks, spans, self._begin(spans))
        return LaterOutcome(finish) if self.earlier_stages else finish()

    @torch.inference_mode()
    def next_logits(self, spans: list[TokenSpan]) -> Tensor:
        """The logits after each span, for use without a scheduler."""
        return self._logits(self._last_states(self._final(self._states(spans)), spans, [1] * len(spans)))

    def continuations(self, spans: list[TokenSpan], draws: list[DrawParams]) -> list[int]:
        tokens = self.kernels.draw(self.next_logits(spans), upload(draws, torch.float64, self._device))
        return tokens.tolist()

    @torch.inference_mode()
    def read_alone(self, tokens: list[int], chunk_size: int = 256) -> Tensor:
        """Each token's row of `states`. It overwrites the cache, so it is not for a serving engine."""
        starts = range(0, len(tokens), chunk_size)
        spans = (self.span_at(0, tokens, at, min(at + chunk_size, len(tokens))) for at in starts)
        return torch.cat([self.states([span]).clone() for span in spans])

    @torch.inference_mode()
    def states(self, spans: list[TokenSpan]) -> Tensor:
        """Each token's final hidden state, followed by any features. They hold until the next call."""
        return self._states(spans)[: sum(span.stop - span.start for span in spans)]

    def forward(self, embeddings: Tensor, indices: StepIndices) -> Tensor:
        """Computes this rank's part of a step."""
        if indices.tables:
            self._tables.apply(indices.tables)
        states = self._graphs(embeddings, indices)
        if self.model.offloader:
            self.model.offloader.after_step()
        return states

    @torch.inference_mode()
    def _outcome(
        self, chunks: list[TokenChunk], spans: list[TokenSpan], finish: Callable[[], Tensor]
    ) -> StepOutcome:
        hidden = finish()
        if self.on_states:
            self.on_states(spans, hidden)
        hidden = self._final(hidden)
        counts = [0 if one.is_dropped else one.yields_token + len(one.sequence.drafts) for one in chunks]
        scores = self._scores(chunks, spans, hidden) if any(one.scored for one in chunks) else None
        states = self._last_states(hidden, spans, counts)
        yielding = [chunk for chunk, count in zip(chunks, counts, strict=True) if count]
        return StepOutcome(yielding, self._logits(states) if yielding else states, self._sampler, scores)

    def _final(self, states: Tensor) -> Tensor:
        """A view of `states` without their features."""
        return states[:, : self.model.plan.hidden_size] if self.model.feature_layers else states

    def _states(self, spans: list[TokenSpan]) -> Tensor:
        """`states`, followed by those of any padding."""
        return self._begin(spans)()

    def _begin(self, spans: list[TokenSpan]) -> Callable[[], Tensor]:
        """Begins a step, and returns what computes its `_states`. Steps must end in the order they began."""
        images = image_rows(spans) if self._vision else []
        shape = StepShape(sum(span.stop - span.start for span in spans), len(spans))
        recorded = None if images else self._graphs.recorded_shape(shape)  # images change the inputs' widths
        return self._compute(spans, images, recorded or shape, is_recorded=bool(recorded))

    def _compute(
        self, spans: list[TokenSpan], images: list[ImageRows], shape: StepShape, *, is_recorded: bool
    ) -> Callable[[], Tensor]:
        lists = list(index_lists(spans, shape, self._kinds, self.block_size))
        if self._vision:
            lists += (filled(one, shape.tokens, 0) for one in position_lists(spans, images, self._vision))
        tables = [[span.table(kind) for span in spans] for kind in self._block_kinds]
        changes = self._tracker.changes(tables, [self.blocks_for(span.stop) for span in spans])
        embeddings = self.model.embed(self._token_ids(spans, shape.tokens))
        indices = StepIndices(lists, changes, is_recorded)
        embeddings = with_images(embeddings, images) if images else embeddings
        if self.earlier_stages:
            return self.earlier_stages.send(embeddings, indices, lambda rows: self.forward(rows, indices))
        return partial(self.forward, embeddings, indices)

    def _token_ids(self, spans: list[TokenSpan], rows: int) -> Tensor:
        known: list[int] = []
        drawn: dict[int, int] = {}
        for span in spans:
            if span.last_draw is not None:
                drawn[len(known)] = span.last_draw
            known += span.between(span.start, span.stop) or [0]
        if not drawn:
            return upload(filled(known, rows, 0), torch.int32, self._device)
        ids, places, draws = upload_indices(
            [filled(known, rows, 0), [*drawn], [*drawn.values()]], self._device
        )
        return ids.index_put_((places,), self._sampler.last.tokens.index_select(0, draws))

    def _pages_of(self, kind: CacheKind, caches: Items[LayerCache], count: int) -> DevicePages:
        return DevicePages(caches, count)

    def _span(self, chunk: TokenChunk) -> TokenSpan:
        sequence, start, stop = chunk
        drafts = sequence.draft_ids
        return TokenSpan(
            sequence.tokens,
            sequence.blocks,
            start,
            stop + len(drafts),
            self._sampler.last.last_rows[sequence] if stop > len(sequence.tokens) else None,
            sequence.window_blocks,
            sequence.state.pages if sequence.state else {},
            sequence.images,
            drafts,
        )

    def _scores(self, chunks: list[TokenChunk], spans: list[TokenSpan], hidden: Tensor) -> PromptScores:
        firsts = accumulate((span.stop - span.start for span in spans), initial=0)
        rows = [
            first + at - one.start for one, first in zip(chunks, firsts, strict=False) for at in one.scored
        ]
        states = hidden.index_select(0, upload(rows, torch.int32, self._device))
        return PromptScores([chunk for chunk in chunks if chunk.scored], states, self._logits)

    def _last_states(self, hidden: Tensor, spans: list[TokenSpan], counts: list[int]) -> Tensor:
        """Of the spans' `hidden` states, a copy of those of the last `counts` tokens of each."""
        if sum(span.stop - span.start for span in spans) == (count := sum(counts)):
            return hidden.narrow_copy(0, 0, count)
        stops = accumulate(span.stop - span.start for span in spans)
        rows = [row for stop, own in zip(stops, counts, strict=True) for row in range(stop - own, stop)]
        return hidden.index_select(0, upload(rows, torch.int32, self._device))

    def _logits(self, states: Tensor) -> Tensor:
        # A model's vocabulary may be padded past its tokenizer's, with ids that spell nothing.
        logits = self.model.logits(states)
        return logits if logits.shape[1] == self.vocab_size else logits[:, : self.vocab_size]
