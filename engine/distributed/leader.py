"""Rank 0: the ordinary engine or an earlier stage, with a runner and pages that drive the other ranks."""

from collections.abc import Mapping, Sequence

import torch
from msgspec.structs import replace
from torch import Tensor

from saltgate.engine.cache.kinds import CacheKind
from saltgate.engine.config import EngineConfig
from saltgate.engine.devices.shard import Shard
from saltgate.engine.distributed import ranks
from saltgate.engine.errors import ModelError
from saltgate.engine.loading.source import ModelSource
from saltgate.engine.models.decoder import Decoder
from saltgate.engine.models.layers.base import LayerCache
from saltgate.engine.runtime.pages import DevicePages
from saltgate.engine.runtime.runner import ModelRunner
from saltgate.engine.runtime.spans import StepIndices


class LeaderSource(ModelSource):
    def __init__(self, config: EngineConfig, stage: int = -1) -> None:
        super().__init__(config, stage=stage)
        self._stage = stage
        self.ranks = ranks.Ranks(self.placement.group)

    def load(self, context: int | None = None) -> Decoder:
        # Rank 0 may have to calibrate int4 weights, which the others then find in the store.
        model = super().load(context) if self.placement.quantization == "int4" else None
        self.ranks.send_each([self._load_command(rank) for rank in range(1, self.placement.shard.size)])
        model = model or super().load(context)
        self.ranks.replies()
        self.ranks.send(ranks.Connect())
        try:
            with self.ranks.lockstep():
                self.placement.group.connect(self.ranks.folder, self.placement.device)
        except RuntimeError as error:
            raise ModelError(f"the ranks cannot connect to each other: {error}") from error
        self.ranks.replies()
        return model

    def runner_with(self, model: Decoder, page_counts: Mapping[CacheKind, int]) -> ModelRunner:
        self.ranks.send(ranks.Allocate(dict(page_counts), model.feature_layers))
        runner = _LeaderRunner(self, model, page_counts, self._config.block_size)
        self.ranks.replies()
        return runner

    def spare_gpu_bytes(self) -> int:
        self.ranks.send(ranks.Measure())
        return min(super().spare_gpu_bytes(), *(one.spare_bytes for one in self.ranks.replies()))

    def _load_command(self, rank: int) -> ranks.LoadModel:
        config, gpu = for_local_process(self, self._config, rank)
        return ranks.LoadModel(config, rank, self._stage, gpu)


def for_local_process(
    source: ModelSource, config: EngineConfig, offset: int
) -> tuple[EngineConfig, int | None]:
    """The settings and the GPU of another process on this machine. Its GPU is `offset` after the source's."""
    is_gpu = source.placement.device.type == "cuda"
    gpu = (torch.cuda.current_device() + offset) % torch.cuda.device_count() if is_gpu else None
    return replace(config, model=str(source.checkpoint.folder), device="cuda" if is_gpu else "cpu"), gpu


class _LeaderRunner(ModelRunner):
    def __init__(
        self, source: LeaderSource, model: Decoder, page_counts: Mapping[CacheKind, int], block_size: int
    ) -> None:
        self._source = source
        super().__init__(
            model, source.placement, page_counts, block_size, source.vocab_size, source.most_sequences
        )

    def _pages_of(self, kind: CacheKind, caches: Sequence[LayerCache], count: int) -> DevicePages:
        specs = [one for one in self.model.plan.cache_specs(Shard()) if one.kind == kind]
        is_replicated = bool(specs) and all(one.is_replicated for one in specs)
        return (_ReplicatedPages if is_replicated else _WholePages)(caches, count, kind, self._source)

    def forward(self, embeddings: Tensor, indices: StepIndices) -> Tensor:
        with self._source.ranks.lockstep():
            self._source.ranks.send(ranks.RunStep(indices, embeddings.shape[1]))
            self._source.placement.group.broadcast(embeddings)
            return super().forward(embeddings, indices)


class _LeaderPages(DevicePages):
    """Rank 0's pages of one kind, with the way to the other ranks'."""

    def __init__(
        self, caches: Sequence[LayerCache], count: int, kind: CacheKind, source: LeaderSource
    ) -> None:
        super().__init__(caches, count)
        self._kind = kind
        self._source = source


class _ReplicatedPages(_LeaderPages):
    """Pages that are the same on every rank. They are read from rank 0 alone, and written to all."""

    def write(self, blocks: Sequence[int], contents: Sequence[bytes]) -> None:
        super().write(blocks, contents)  # first, for the reason that `_WholePages` gives
        command = ranks.WritePages(self._kind, list(blocks), list(contents))
        self._source.ranks.move_pages([command] * (self._source.placement.shard.size - 1))


class _WholePages(_LeaderPages):
    """Pages whose bytes are those of each rank in turn.

    Rank 0 copies its own first. On a GPU that waits for the steps which it has queued, and those cannot end
    before every rank has written their caches. So the others' copies need no ordering of their own.
    """

    def __init__(
        self, caches: Sequence[LayerCache], count: int, kind: CacheKind, source: LeaderSource
    ) -> None:
        super().__init__(caches, count, kind, source)
        self.ranks, self._rank_bytes = source.placement.shard.size, self.block_bytes
        self.block_bytes *= self.ranks

    def read(self, blocks: Sequence[int]) -> list[bytes]:
        own = super().read(blocks)
        others = self._source.ranks.move_pages([ranks.ReadPages(self._kind, list(blocks))] * (self.ranks - 1))
        return [b"".join(parts) for parts in zip(own, *(one.contents for one in others), strict=True)]

    def write(self, blocks: Sequence[int], contents: Sequence[bytes]) -> None:
        if any(len(page) != self.block_bytes for page in contents):  # or it would be another rank that fails
            raise ValueError(f"a page has {self.block_bytes} bytes")
        width = self._rank_bytes
        own, *others = (
            [page[at : at + width] for page in contents] for at in range(0, self.block_bytes, width)
        )
        super().write(blocks, own)
        self._source.ranks.move_pages([ranks.WritePages(self._kind, list(blocks), parts) for parts in others])
