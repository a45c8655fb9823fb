from functools import partial

import torch
from torch import Tensor

from engine.kernels.layout import Batch
from engine.models.llama import Llama
from engine.pages import DevicePages
from engine.placement import Placement
from engine.replays import Replays
from engine.sampling.sampler import sample
from engine.scheduler.sequence import Chunk, Sample

_Span = tuple[
    list[int], list[int], int, int
]  # a sequence's tokens and blocks, and the start and stop to compute


class ModelRunner:
    """Owns the KV tensors, and runs the scheduler's chunks through the model."""

    def __init__(
        self, model: Llama, placement: Placement, *, block_count: int, block_size: int, vocab_size: int
    ) -> None:
        self.model = model
        self._device = placement.device
        self._block_size = block_size
        self._vocab_size = vocab_size
        shape = (block_count, model.config.kv_heads, block_size, model.config.head_size)
        self._cache = [
            placement.kernels.allocate_kv(shape, placement.dtype, placement.device)
            for _ in range(model.config.num_hidden_layers)
        ]
        self.pages = DevicePages(self._cache)
        table_width = min(block_count, -(-model.max_length // block_size))
        self._replays = Replays(partial(model.forward, cache=self._cache), placement.kernels, table_width)

    @torch.inference_mode()
    def run(self, chunks: list[Chunk]) -> list[Sample]:
        hidden = self._forward([(one.tokens, one.blocks, start, stop) for one, start, stop in chunks])
        last_rows, sequences, row = [], [], -1
        for chunk in chunks:
            row += chunk.stop - chunk.start
            if chunk.yields_token:
                last_rows.append(row)
                sequences.append(chunk.sequence)
        if not sequences:
            return []
        # A model's vocabulary may be padded past its tokenizer's, with ids that spell nothing.
        return sample(self.model.logits(hidden[last_rows])[:, : self._vocab_size], sequences)

    @torch.inference_mode()
    def read_alone(self, tokens: list[int], chunk_size: int = 256) -> Tensor:
        """Each token's final hidden state. It overwrites the cache, so it is not for a serving engine."""
        blocks = list(range(-(-len(tokens) // self._block_size)))[::-1]  # any order will do
        starts = range(0, len(tokens), chunk_size)
        return torch.cat(
            [
                self._forward([(tokens, blocks, at, min(at + chunk_size, len(tokens)))]).clone()
                for at in starts
            ]
        )

    def _forward(self, spans: list[_Span]) -> Tensor:
        """The final hidden state of every token in the spans."""
        token_ids: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        query_starts = [0]
        size = self._block_size
        for tokens, blocks, start, stop in spans:
            token_ids += tokens[start:stop]
            positions += range(start, stop)
            slots += [blocks[at // size] * size + at % size for at in range(start, stop)]
            query_starts.append(len(token_ids))
        tables = [blocks for _, blocks, _, _ in spans]
        width = max(map(len, tables))
        batch = Batch(
            positions=self._tensor(positions),
            slots=self._tensor(slots),
            query_starts=self._tensor(query_starts),
            context_lengths=self._tensor([stop for *_, stop in spans]),
            block_tables=self._tensor([table + [0] * (width - len(table)) for table in tables]),
        )
        return self._replays(self.model.embed(self._tensor(token_ids)), batch)

    def _tensor(self, values: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._device)
