"""Runs a draft head on the target's device."""

from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from saltgate.engine.devices.copies import upload, upload_indices
from saltgate.engine.devices.placement import Placement
from saltgate.engine.models.heads.base import DraftHead
from saltgate.engine.runtime.block_tables import BlockTables, TableTracker
from saltgate.engine.runtime.graph_runner import GraphRunner
from saltgate.engine.runtime.shapes import StepShape
from saltgate.engine.runtime.spans import StepIndices, TokenSpan, batches_of, filled, index_lists, slots_of


class HeadRunner:
    """Owns a head's KV and the states that it reads, with a row for each slot of the target's blocks."""

    def __init__(
        self,
        head: DraftHead,
        placement: Placement,
        *,
        blocks: int,
        block_size: int,
        max_length: int,
        most_sequences: int,
    ) -> None:
        self.head = head
        self.kernels = placement.kernels
        self.block_size = block_size
        self._device = placement.device
        self._activation_dtype = placement.activation_dtype
        self._kinds = kinds = head.plan.cache_kinds
        shape = blocks * block_size, head.plan.hidden_size
        self._states = torch.empty(shape, dtype=placement.dtype, device=placement.device)
        caches = [
            spec.allocate(blocks, block_size, placement) for spec in head.plan.cache_specs(placement.shard)
        ]
        # Layers with a window use the same blocks, so one table serves every kind.
        sizes = 1, most_sequences, min(blocks, -(-max_length // block_size))
        self._tracker, self._tables = TableTracker(*sizes), BlockTables(*sizes, self._device)
        tables = self._tables.of_step * len(kinds)
        batches = partial(batches_of, kinds=kinds, tables=tables, has_grid_positions=False)
        self._graphs = GraphRunner(
            partial(head.forward, caches=caches), batches, self.kernels, most_sequences
        )

    @torch.inference_mode()
    def record_steps(self, token_budget: int) -> None:
        """Records each padded shape, from a step that is all padding."""
        for shape in self._graphs.shapes_to_record(token_budget):
            self.head.logits(self._forward([], shape, is_recorded=True)[: shape.sequences])

    def keep(self, spans: list[TokenSpan], outputs: Tensor) -> None:
        """Stores the states for the target's `outputs` of these spans."""
        slots = self._slots(spans)
        self._store(slots, self.head.project(outputs[: len(slots)]))

    def clear(self, blocks: list[int]) -> None:
        """Sets the states in these blocks to zeros."""
        by_block = self._states.view(-1, self.block_size * self._states.shape[1])
        by_block.index_fill_(0, upload(blocks, torch.int64, self._device), 0)

    def read(self, spans: list[TokenSpan]) -> Tensor:
        """Computes the spans' rows, and returns a copy of the result of each one's last."""
        shape = StepShape(sum(span.stop - span.start for span in spans), len(spans))
        recorded = self._graphs.recorded_shape(shape)
        results = self._forward(spans, recorded or shape, is_recorded=bool(recorded))
        lasts = [stop - 1 for stop in accumulate(span.stop - span.start for span in spans)]
        return results.index_select(0, upload(lasts, torch.int32, self._device))

    def predict(self, spans: list[TokenSpan], results: Tensor) -> Tensor:
        """The logits of the spans' `results`, which serve as the next states until the target's come."""
        following = [span._replace(start=span.stop, stop=span.stop + 1) for span in spans]
        self._store(self._slots(following), results)
        return self.head.logits(results)

    def _forward(self, spans: list[TokenSpan], shape: StepShape, *, is_recorded: bool) -> Tensor:
        counts = [-(-span.stop // self.block_size) for span in spans]
        if changes := self._tracker.changes([[span.blocks for span in spans]], counts):
            self._tables.apply(changes)
        tokens = [token for span in spans for token in span.between(span.start + 1, span.stop + 1)]
        padded = [filled(one, shape.tokens, 0) for one in (tokens, self._slots(spans))]
        token_ids, slots = upload_indices(padded, self._device)
        states = self._states.index_select(0, slots).to(self._activation_dtype)
        lists = list(index_lists(spans, shape, self._kinds, self.block_size))
        inputs = torch.cat([self.head.embed(token_ids), states], dim=1)
        return self._graphs(inputs, StepIndices(lists, None, is_recorded))

    def _slots(self, spans: list[TokenSpan]) -> list[int]:
        return [slot for span in spans for slot in slots_of(span, "full", self.block_size)]

    def _store(self, slots: list[int], states: Tensor) -> None:
        self._states.index_copy_(0, upload(slots, torch.int64, self._device), states.to(self._states.dtype))
