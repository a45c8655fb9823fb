"""Qwen2.5-VL, Qwen3-VL and Qwen3.5: the whole image is one tile, of about its own shape and size."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self

import msgspec
from PIL.Image import Image, Resampling

from saltgate.engine.vision.plan import TowerPlan, VisionPlan
from saltgate.engine.vision.processor import ImageLayout, Processor, Size, Tile
from saltgate.engine.vision.settings import (
    ACTIVATIONS,
    ActivationName,
    Count,
    Json,
    Positive,
    ProcessorConfig,
)

# The published configs allow 16,384. A layer of the tower cannot be interrupted, and its time grows with the
# square of the tokens, so one such image would hold up every other request.
MOST_TOKENS = 4096

_TOKEN = "<|image_pad|>"
_MARKER = f"<|vision_start|>{_TOKEN}<|vision_end|>"
_MOST_RATIO = 200
_LOW_DETAIL_PIXELS = 512 * 512

_Depth = Annotated[int, msgspec.Meta(ge=1, le=1024)]


@dataclass(frozen=True, kw_only=True)
class QwenProcessor(Processor):
    token_side: int  # in pixels
    least_pixels: int
    most_pixels: int
    resample: Resampling

    marker = _MARKER
    token = _TOKEN

    @property
    def largest_tile(self) -> Tile:
        side = self.token_side
        least, most = self.least_pixels / side**2, self.most_pixels / side**2
        # Rounding can go past the limit: a thin image keeps one row, and an enlarged one gains up to one.
        thin, enlarged = math.sqrt(_MOST_RATIO * most), least + math.sqrt((_MOST_RATIO + 3) * least) + 1
        tokens = int(max(most, thin, enlarged))
        return Tile(tokens * side, side, 1, tokens)

    def at_low_detail(self) -> Self:
        return self.within(_LOW_DETAIL_PIXELS)

    def within(self, pixels: int) -> Self:
        return replace(
            self, least_pixels=min(self.least_pixels, pixels), most_pixels=min(self.most_pixels, pixels)
        )

    def layout(self, size: Size) -> ImageLayout:
        return ImageLayout(_MARKER, [self._tile(size)])

    def cut(self, image: Image) -> list[Image]:
        tile = self._tile(Size(*image.size))
        return [image.resize((tile.width, tile.height), self.resample)]

    def _tile(self, size: Size) -> Tile:
        # `transformers` refuses a thinner image. Here that would end a conversation, so it is stretched.
        shortest = math.ceil(max(size) / _MOST_RATIO)
        size = Size(max(size.width, shortest), max(size.height, shortest))
        side, pixels = self.token_side, size.width * size.height
        columns, rows = (round(edge / side) for edge in size)
        if rows * columns * side**2 > self.most_pixels:
            excess = math.sqrt(pixels / self.most_pixels)
            columns, rows = (max(1, math.floor(edge / excess / side)) for edge in size)
        elif rows * columns * side**2 < self.least_pixels:
            growth = math.sqrt(self.least_pixels / pixels)
            columns, rows = (math.ceil(edge * growth / side) for edge in size)
        return Tile(columns * side, rows * side, rows, columns)


@dataclass(frozen=True, kw_only=True)
class QwenTowerPlan(TowerPlan):
    """A transformer with RoPE over rows and columns. An MLP merges each square of patches into one token."""

    merged: int  # the side of that square
    frames: int  # in a patch. An image is repeated for each
    rope_theta: float

    def __post_init__(self) -> None:
        if self.hidden_size % (4 * self.heads):
            raise ValueError("the tower's hidden_size must be a multiple of 4 times its num_heads")

    @property
    def joined_size(self) -> int:
        return self.hidden_size * self.merged**2

    @property
    def projection_weights(self) -> int:
        return self.joined_size * (self.joined_size + self.output_size)


@dataclass(frozen=True, kw_only=True)
class Qwen25TowerPlan(QwenTowerPlan):
    """It has RMS norms and gated MLPs, and most layers attend within squares of `window` tokens a side."""

    window: int
    full_layers: frozenset[int]

    @property
    def layer_weights(self) -> int:
        return super().layer_weights + self.hidden_size * self.inner_size


@dataclass(frozen=True, kw_only=True)
class Qwen3TowerPlan(QwenTowerPlan):
    """It adds learned positions. The `deepstack` layers' states are merged too, for the decoder's layers."""

    position_side: int
    deepstack: tuple[int, ...]

    @property
    def projection_weights(self) -> int:
        return super().projection_weights + len(self.deepstack) * self.joined_size**2


class _Pixels(msgspec.Struct, frozen=True):
    shortest_edge: Count = 56 * 56  # areas, despite their names
    longest_edge: Count = 28 * 28 * 1280


class _ProcessorConfig(ProcessorConfig, frozen=True, kw_only=True):
    image_mean: tuple[float, float, float] = (0.48145466, 0.4578275, 0.40821073)
    image_std: tuple[Positive, Positive, Positive] = (0.26862954, 0.26130258, 0.27577711)
    size: _Pixels = _Pixels()
    min_pixels: Count | None = None  # these two outrank `size`
    max_pixels: Count | None = None
    patch_size: Count = 14
    merge_size: Count = 2


class _Rope(msgspec.Struct, frozen=True):
    rope_type: Literal["axial", "default"] = "axial"
    rope_theta: Annotated[float, msgspec.Meta(gt=1)] = 10_000.0


class _VisionConfig(msgspec.Struct, frozen=True, kw_only=True):
    """A `vision_config`, with Qwen3's defaults in `transformers`, which leaves some out when it writes."""

    depth: _Depth = 27
    hidden_size: Count = 1152
    intermediate_size: Count = 4304
    num_heads: Count = 16
    hidden_act: ActivationName = "gelu_pytorch_tanh"
    in_channels: Literal[3] = 3
    patch_size: Count = 16
    spatial_merge_size: Count = 2
    temporal_patch_size: Count = 2
    out_hidden_size: Count = 3584
    rope_parameters: _Rope = _Rope()

    def plan_fields(self, settings: _ProcessorConfig) -> Json:
        if (settings.patch_size, settings.merge_size) != (self.patch_size, self.spatial_merge_size):
            raise ValueError("the processor's patch_size and merge_size must be the tower's")
        return {
            "hidden_size": self.hidden_size,
            "inner_size": self.intermediate_size,
            "layers": self.depth,
            "heads": self.num_heads,
            "patch_size": self.patch_size,
            "norm_epsilon": 1e-6,
            "output_size": self.out_hidden_size,
            "normalization": settings.normalization,
            "activation": ACTIVATIONS[self.hidden_act],
            "merged": self.spatial_merge_size,
            "frames": self.temporal_patch_size,
            "rope_theta": self.rope_parameters.rope_theta,
        }


class _Qwen25Config(_VisionConfig, frozen=True, kw_only=True):
    depth: _Depth = 32
    hidden_size: Count = 3584
    intermediate_size: Count = 3420
    hidden_act: ActivationName = "silu"
    patch_size: Count = 14
    window_size: Count = 112  # in pixels
    fullatt_block_indexes: frozenset[int] = frozenset([7, 15, 23, 31])


class _Qwen3Config(_VisionConfig, frozen=True, kw_only=True):
    num_position_embeddings: Count = 2304
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)


def plan_qwen2_5_vl(config: Json, processor_config: Json) -> VisionPlan:
    vision = msgspec.convert(config.get("vision_config"), _Qwen25Config)
    settings = msgspec.convert(processor_config, _ProcessorConfig)
    if not (window := vision.window_size // vision.patch_size // vision.spatial_merge_size):
        raise ValueError("the tower's window_size is less than a token's side")
    fields = vision.plan_fields(settings)
    return _plan(Qwen25TowerPlan(**fields, window=window, full_layers=vision.fullatt_block_indexes), settings)


def plan_qwen3_vl(config: Json, processor_config: Json, *, has_deepstack: bool = True) -> VisionPlan:
    vision = msgspec.convert(config.get("vision_config"), _Qwen3Config)
    settings = msgspec.convert(processor_config, _ProcessorConfig)
    deepstack = vision.deepstack_visual_indexes if has_deepstack else ()
    if list(deepstack) != [layer for layer in range(vision.depth) if layer in deepstack]:
        raise ValueError("deepstack_visual_indexes must be layers of the tower, in order")
    fields = vision.plan_fields(settings)
    fields["output_size"] *= 1 + len(deepstack)
    side = math.isqrt(vision.num_position_embeddings)
    return _plan(Qwen3TowerPlan(**fields, position_side=side, deepstack=deepstack), settings)


def plan_qwen3_5(config: Json, processor_config: Json) -> VisionPlan:
    return plan_qwen3_vl(config, processor_config, has_deepstack=False)


def _plan(tower: QwenTowerPlan, settings: _ProcessorConfig) -> VisionPlan:
    side = tower.patch_size * tower.merged
    processor = QwenProcessor(
        token_side=side,
        least_pixels=settings.min_pixels or settings.size.shortest_edge,
        most_pixels=settings.max_pixels or settings.size.longest_edge,
        resample=settings.resample,
    )
    return VisionPlan(processor=processor.within(MOST_TOKENS * side**2), tower=tower, has_grid_positions=True)
