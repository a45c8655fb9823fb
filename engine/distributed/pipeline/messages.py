"""What stages tell each other. Micro-batches go round the ring, and each stage has a link for commands."""

from typing import Literal, Self

import torch
from msgspec import Struct
from torch import Tensor

from saltgate.engine.cache.kinds import CacheKind
from saltgate.engine.config import EngineConfig
from saltgate.engine.devices.placement import Placement
from saltgate.engine.distributed.ranks import Allocate, Measure, ReadPages, WritePages
from saltgate.engine.loading.sizing import Room
from saltgate.engine.loading.source import ModelSource
from saltgate.engine.messages import Endpoint
from saltgate.engine.runtime.spans import StepIndices

Role = Literal["commands", "inputs", "outputs"]


class Join(Struct):
    """The first message to a stage on the network. With its commands, it learns where the next stage is."""

    role: Role
    next_stage: Endpoint | None = None


class LoadStage(Struct):
    """The first message to a stage on the engine's machine. `gpu` is that of its first rank."""

    config: EngineConfig
    stage: int
    gpu: int | None


class Activations(Struct):
    """A micro-batch between two stages. `slowest_seconds` is the longest that a stage has worked on it."""

    number: int
    indices: StepIndices
    values: bytearray
    slowest_seconds: float = 0

    @classmethod
    def of(cls, number: int, indices: StepIndices, rows: Tensor) -> Self:
        return cls(number, indices, bytearray(rows.cpu().contiguous().view(torch.uint8).numpy().data))

    def on(self, placement: Placement) -> Tensor:
        rows = torch.frombuffer(self.values, dtype=placement.activation_dtype)
        return rows.view(self.indices.shape.tokens, -1).to(placement.device, copy=True)


class PageFormat(Struct):
    layout: str
    block_bytes: int
    ranks: int


class StageReply(Struct):
    """A stage answers each command, and first of all says its `terms`."""

    error: str | None = None
    terms: dict[str, str] = {}
    room: Room | None = None
    formats: dict[CacheKind, PageFormat] = {}  # of the kinds of cache that it has layers of
    contents: list[bytes] = []


StageCommand = Allocate | Measure | ReadPages | WritePages


def terms_of(source: ModelSource, layers: range, *, is_remote: bool) -> dict[str, str]:
    """What the stage with these `layers` must agree on with the engine. Each machine chooses for itself."""
    placement = source.placement
    return {
        "layers": f"{layers.start} to {layers.stop - 1}",
        "device": placement.device.type,
        "kernels": type(placement.kernels).__name__,
        "dtype": str(placement.dtype),
        "quantization": placement.weight_format,
        "KV formats": " and ".join(placement.kv_formats),
        "weights": source.fingerprint() if is_remote else "",
    }
