"""Runs one rank's model on its device."""

from collections.abc import Callable, Mapping
from collections.abc import Sequence as Items
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from saltgate.engine.cache.kinds import CacheKind
from saltgate.engine.devices.copies import upload, upload_indices
from saltgate.engine.devices.placement import Placement
from saltgate.engine.kernels.layout import DrawParams
from saltgate.engine.models.decoder import Decoder
from saltgate.engine.models.layers.base import LayerCache
from saltgate.engine.runtime.graph_runner import Forward, GraphRunner
from saltgate.engine.runtime.image_inputs import image_rows, position_lists, with_images
from saltgate.engine.runtime.pages import DevicePages
from saltgate.engine.runtime.spans import TokenSpan, batches_of, index_lists, shaped
from saltgate.engine.sampling.logprobs import PromptScores
from saltgate.engine.sampling.sampler import StepOutcome
from saltgate.engine.scheduler.sequence import Sequence, TokenChunk


class ModelRunner:
    """Owns the caches' tensors, and runs the scheduler's chunks through the model."""

    def __init__(
        self,
        model: Decoder,
        placement: Placement,
        page_counts: Mapping[CacheKind, int],
        block_size: int,
        vocab_size: int,
    ) -> None:
        self.model = model
        self.works_ahead = placement.device.type == "cuda"
        self._device = placement.device
        self._kernels = placement.kernels
        self.block_size = block_size
        self.vocab_size = vocab_size
        self._kinds = kinds = model.plan.cache_kinds
        caches = [spec.allocate(page_counts[spec.kind], block_size, placement) for spec in model.cache_specs]
        declared = list(zip(model.cache_specs, caches, strict=True))
        self.pages = [
            self._pages_of(kind, [cache for spec, cache in declared if spec.kind == kind], page_counts[kind])
            for kind in kinds
        ]
        table_width = min(page_counts["full"], self.blocks_for(model.max_length))
        self._slot_blocks = min(table_width, page_counts.get("window", table_width))
        self._vision = vision = model.plan.vision
        batches = partial(
            batches_of, kinds=kinds, has_grid_positions=bool(vision and vision.has_grid_positions)
        )
        self._run: Forward = lambda embeddings, indices: model.forward(embeddings, batches(indices), caches)
        self._graphs = GraphRunner(self._run, placement.kernels, table_width)
        self._last_draws = torch.empty(0)
        self._last_rows: dict[Sequence, int] = {}

    def blocks_for(self, token_count: int) -> int:
        return -(-token_count // self.block_size)

    def span_at(self, slot: int, tokens: list[int], start: int, stop: int) -> TokenSpan:
        """A span for use without a scheduler. Each `slot` has pages for the model's whole length."""
        assert self.blocks_for(stop) <= self._slot_blocks
        last = (slot + 1) * self._slot_blocks - 1
        blocks = list(range(last, last - self.blocks_for(stop), -1))  # any order will do
        return TokenSpan(tokens, blocks, start, stop, states={start: slot, stop: slot})

    @torch.inference_mode()
    def start(self, chunks: list[TokenChunk]) -> StepOutcome:
        spans = list(map(self._span, chunks))
        counts = [chunk.yields_token + len(chunk.sequence.drafts) for chunk in chunks]
        hidden = self.states(spans)
        scores = self._scores(chunks, spans, hidden) if any(one.scored for one in chunks) else None
        states = self._last_states(hidden, spans, counts)
        yielding = [chunk for chunk in chunks if chunk.yields_token]
        logits = self._logits(states) if yielding else states
        outcome = StepOutcome(yielding, states, logits, self._kernels, scores)
        if outcome.first:
            self._last_draws = outcome.first.tokens
            self._last_rows = {chunk.sequence: row for row, chunk in enumerate(yielding)}
        return outcome

    @torch.inference_mode()
    def next_logits(self, spans: list[TokenSpan]) -> Tensor:
        """The logits after each span, for use without a scheduler."""
        return self._logits(self._last_states(self.states(spans), spans, [1] * len(spans)))

    def continuations(self, spans: list[TokenSpan], draws: list[DrawParams]) -> list[int]:
        tokens = self._kernels.draw(self.next_logits(spans), upload(draws, torch.float64, self._device))
        return tokens.tolist()

    @torch.inference_mode()
    def read_alone(self, tokens: list[int], chunk_size: int = 256) -> Tensor:
        """Each token's final hidden state. It overwrites the cache, so it is not for a serving engine."""
        starts = range(0, len(tokens), chunk_size)
        spans = (self.span_at(0, tokens, at, min(at + chunk_size, len(tokens))) for at in starts)
        return torch.cat([self.states([span]).clone() for span in spans])

    def states(self, spans: Items[TokenSpan]) -> Tensor:
        """The final hidden state of every token in the spans. It holds until the next call."""
        token_ids: list[int] = []
        unknown: dict[int, int] = {}
        for span in spans:
            if span.last_draw is not None:
                unknown[len(token_ids)] = span.last_draw
            token_ids += span.tokens[span.start : span.stop] or [0]
        lists = list(index_lists(spans, self._kinds, self.block_size))
        images = image_rows(spans) if self._vision else []
        if self._vision:
            lists += position_lists(spans, images, self._vision)
        ids, places, draws, *indices = upload_indices(
            [token_ids, [*unknown], [*unknown.values()], *lists], self._device
        )
        if unknown:
            ids[places] = self._last_draws.index_select(0, draws)
        embeddings = with_images(self.model.embed(ids), images) if images else self.model.embed(ids)
        step = partial(self._forward, embeddings, indices, has_images=bool(images))
        return self._share(step, embeddings, lists, has_images=bool(images))

    @torch.inference_mode()
    def follow(self, embeddings: Tensor, lists: list[list[int]], *, has_images: bool) -> None:
        """Computes, on another rank, the step that rank 0 has shared."""
        self._forward(embeddings, upload_indices(lists, self._device), has_images=has_images)

    def _share(
        self, step: Callable[[], Tensor], embeddings: Tensor, lists: list[list[int]], *, has_images: bool
    ) -> Tensor:
        """Runs `step`, together with any other ranks."""
        return step()

    def _forward(self, embeddings: Tensor, indices: list[Tensor], *, has_images: bool) -> Tensor:
        if has_images:  # its inputs are not those of a recorded step
            return self._run(embeddings, shaped(indices, self._kinds))
        return self._graphs(embeddings, shaped(indices, self._kinds), sequences=len(indices[2]))

    def _pages_of(self, kind: CacheKind, caches: Items[LayerCache], count: int) -> DevicePages:
        return DevicePages(caches, count)

    def _span(self, chunk: TokenChunk) -> TokenSpan:
        sequence, start, stop = chunk
        tokens = sequence.tokens
        last_draw = self._last_rows[sequence] if stop > len(tokens) else None
        if drafts := [draft.token_id for draft in sequence.drafts]:
            tokens, stop = tokens + drafts, stop + len(drafts)
        states = sequence.state.pages if sequence.state else {}
        return TokenSpan(
            tokens, sequence.blocks, start, stop, last_draw, sequence.window_blocks, states, sequence.images
        )

    def _scores(self, chunks: list[TokenChunk], spans: list[TokenSpan], hidden: Tensor) -> PromptScores:
        firsts = accumulate((span.stop - span.start for span in spans), initial=0)
        rows = [
            first + at - one.start for one, first in zip(chunks, firsts, strict=False) for at in one.scored
        ]
        states = hidden.index_select(0, upload(rows, torch.int32, self._device))
        return PromptScores([chunk for chunk in chunks if chunk.scored], states, self._logits)

    def _last_states(self, hidden: Tensor, spans: list[TokenSpan], counts: list[int]) -> Tensor:
        """Of the spans' `hidden` states, those of the last `counts` tokens of each."""
        if len(hidden) == sum(counts):
            return hidden
        stops = accumulate(span.stop - span.start for span in spans)
        rows = [row for stop, count in zip(stops, counts, strict=True) for row in range(stop - count, stop)]
        return hidden.index_select(0, upload(rows, torch.int32, self._device))

    def _logits(self, states: Tensor) -> Tensor:
        # A model's vocabulary may be padded past its tokenizer's, with ids that spell nothing.
        return self.model.logits(states)[:, : self.vocab_size]
