"""Rank 0: the ordinary engine, with a runner and pages that take the other ranks along."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from msgspec.structs import replace
from torch import Tensor

from engine import sizing
from engine.config import EngineConfig
from engine.distributed.rank_messages import Allocate, Connect, Load, Measure, ReadPages, Step, WritePages
from engine.distributed.ranks import Ranks
from engine.errors import ModelError
from engine.models.decoder import Decoder
from engine.models.parts import LayerCache
from engine.models.plan import CacheKind
from engine.pages import DevicePages
from engine.runner import ModelRunner
from engine.source import ModelSource


@contextmanager
def leading(config: EngineConfig, on_rank_lost: Callable[[], object] | None) -> Iterator[ModelSource]:
    """For putting an engine together. Unless that fails, the ranks live as long as the engine does."""
    source = _LeadingSource(config)
    try:
        yield source
    except BaseException:
        source.ranks.stop()
        raise
    source.ranks.on_loss = on_rank_lost
    with source.ranks.in_step():  # it raises if one died a moment ago
        weakref.finalize(source, source.ranks.stop)


class _LeadingSource(ModelSource):
    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        if self.placement.device.type == "cpu":  # there, all ranks draw on one memory
            sizing.check_fits(self.plan, self.placement)
        self.ranks = Ranks(self.placement.group)

    def load(self, context: int | None = None) -> Decoder:
        # Rank 0 may have to calibrate int4 weights, which the others then find in the store.
        model = super().load(context) if self.placement.quantization == "int4" else None
        self.ranks.tell_each([self._load_order(rank) for rank in range(1, self.placement.shard.size)])
        model = model or super().load(context)
        self.ranks.answers()
        self.ranks.tell(Connect())
        try:
            with self.ranks.in_step():
                self.placement.group.connect(self.ranks.folder, self.placement.device)
        except RuntimeError as error:
            raise ModelError(f"the ranks cannot connect to each other: {error}") from error
        self.ranks.answers()
        return model

    def runner_with(self, model: Decoder, page_counts: Mapping[CacheKind, int]) -> ModelRunner:
        self.ranks.tell(Allocate(dict(page_counts)))
        runner = _LeadingRunner(self, model, page_counts, self._config.block_size)
        self.ranks.answers()
        return runner

    def spare_gpu_bytes(self) -> int:
        self.ranks.tell(Measure())
        return min(super().spare_gpu_bytes(), *(one.spare_bytes for one in self.ranks.answers()))

    def _load_order(self, rank: int) -> Load:
        is_gpu = self.placement.device.type == "cuda"
        gpu = (torch.cuda.current_device() + rank) % torch.cuda.device_count() if is_gpu else None
        config = replace(self._config, model=str(self.checkpoint.folder), device="cuda" if is_gpu else "cpu")
        return Load(config, rank, gpu)


class _LeadingRunner(ModelRunner):
    def __init__(
        self, source: _LeadingSource, model: Decoder, page_counts: Mapping[CacheKind, int], block_size: int
    ) -> None:
        self._source = source
        super().__init__(
            model,
            source.placement,
            page_counts=page_counts,
            block_size=block_size,
            vocab_size=source.vocab_size,
        )

    def _pages_of(self, kind: CacheKind, caches: Sequence[LayerCache], count: int) -> DevicePages:
        return _WholePages(caches, count, kind, self._source)

    def _share(self, step: Callable[[], Tensor], embeddings: Tensor, lists: list[list[int]]) -> Tensor:
        ranks = self._source.ranks
        with ranks.in_step():
            ranks.tell(Step(lists))
            self._source.placement.group.broadcast(embeddings)
            return step()


class _WholePages(DevicePages):
    """A page's bytes are those of each rank in turn.

    Rank 0 copies its own first. On a GPU that waits for the steps which it has queued, and those cannot end
    before every rank has written their caches. So the others' copies need no ordering of their own.
    """

    def __init__(
        self, caches: Sequence[LayerCache], count: int, kind: CacheKind, source: _LeadingSource
    ) -> None:
        super().__init__(caches, count)
        self._kind = kind
        self._source = source
        self._size, self._rank_bytes = source.placement.shard.size, self.block_bytes
        self.block_bytes *= self._size
        self.layout = f"{self._size} ranks of {self.layout}"

    def read(self, blocks: Sequence[int]) -> list[bytes]:
        own = super().read(blocks)
        others = self._source.ranks.move_pages([ReadPages(self._kind, list(blocks))] * (self._size - 1))
        return [b"".join(parts) for parts in zip(own, *(one.contents for one in others), strict=True)]

    def write(self, blocks: Sequence[int], contents: Sequence[bytes]) -> None:
        if any(len(page) != self.block_bytes for page in contents):  # or it would be another rank that fails
            raise ValueError(f"a page has {self.block_bytes} bytes")
        width = self._rank_bytes
        own, *others = (
            [page[at : at + width] for page in contents] for at in range(0, self.block_bytes, width)
        )
        super().write(blocks, own)
        self._source.ranks.move_pages([WritePages(self._kind, list(blocks), parts) for parts in others])
