"""Idefics3, which SmolVLM is: square tiles of the enlarged image, and then the whole image as one more."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Self

import msgspec
from PIL.Image import Image, Resampling

from saltgate.engine.vision.plan import TowerPlan, VisionPlan
from saltgate.engine.vision.processor import ImageLayout, Processor, Size, Tile
from saltgate.engine.vision.settings import Count, Json, ProcessorConfig, SiglipConfig

_TOKEN = "<image>"
_AROUND = "<fake_token_around_image>"
_WHOLE = f"{_AROUND}<global-img>{_TOKEN}{_AROUND}"


@dataclass(frozen=True, kw_only=True)
class Idefics3Processor(Processor):
    longest_edge: int
    tile: Tile
    splits: bool
    resample: Resampling

    marker = token = _TOKEN

    @property
    def largest_tile(self) -> Tile:
        return self.tile

    def at_low_detail(self) -> Self:
        return replace(self, splits=False)

    def layout(self, size: Size) -> ImageLayout:
        columns, rows = self._grid(self._scaled(size))
        if rows * columns == 1:
            return ImageLayout(_WHOLE, [self.tile])
        lines = (
            "".join(f"{_AROUND}<row_{row + 1}_col_{column + 1}>{_TOKEN}" for column in range(columns))
            for row in range(rows)
        )
        return ImageLayout("\n".join([*lines, "", _WHOLE]), [self.tile] * (rows * columns + 1))

    def cut(self, image: Image) -> list[Image]:
        # The model was trained on images that were resampled at each of these steps.
        side, scaled = self.tile.width, self._scaled(Size(*image.size))
        columns, rows = self._grid(scaled)
        image = image.resize(scaled, self.resample).resize((columns * side, rows * side), self.resample)
        if rows * columns == 1:
            return [image]
        corners = [(column * side, row * side) for row in range(rows) for column in range(columns)]
        tiles = [image.crop((left, top, left + side, top + side)) for left, top in corners]
        return [*tiles, image.resize((side, side), self.resample)]

    def _scaled(self, size: Size) -> Size:
        short = _short_edge(size, self.longest_edge)
        return _oriented_like(size, self.longest_edge, max(1, short + short % 2))

    def _grid(self, scaled: Size) -> Size:
        """The number of tiles across, and down."""
        if not self.splits:
            return Size(1, 1)
        side = self.tile.width
        along = math.ceil(max(scaled) / side)
        return _oriented_like(scaled, along, max(1, math.ceil(_short_edge(scaled, along * side) / side)))


def _short_edge(size: Size, long_edge: int) -> int:
    ratio = size.width / size.height  # as a float, whose rounding decides the count of tiles at times
    return int(long_edge / ratio if size.width >= size.height else long_edge * ratio)


def _oriented_like(size: Size, long: int, short: int) -> Size:
    return Size(long, short) if size.width >= size.height else Size(short, long)


@dataclass(frozen=True, kw_only=True)
class Idefics3TowerPlan(TowerPlan):
    """SigLIP's encoder. Each square of `merged` by `merged` patches is projected to one token."""

    image_size: int
    merged: int

    @property
    def projection_weights(self) -> int:
        return super().projection_weights * self.merged**2


class _Edge(msgspec.Struct, frozen=True):
    longest_edge: Annotated[int, msgspec.Meta(ge=1, le=4096)]


class _ProcessorConfig(ProcessorConfig, frozen=True, kw_only=True):
    resample: Resampling = Resampling.LANCZOS
    size: _Edge = _Edge(4 * 364)
    max_image_size: _Edge = _Edge(364)
    do_image_splitting: bool = True


class _VisionConfig(SiglipConfig, frozen=True, kw_only=True):
    hidden_size: Count = 1152
    num_attention_heads: Count = 16
    patch_size: Count = 32


class _TextConfig(msgspec.Struct, frozen=True):
    hidden_size: Count


class _Config(msgspec.Struct, frozen=True):
    text_config: _TextConfig
    vision_config: _VisionConfig = _VisionConfig()
    scale_factor: Count = 2


def plan(config: Json, processor_config: Json) -> VisionPlan:
    model, settings = msgspec.convert(config, _Config), msgspec.convert(processor_config, _ProcessorConfig)
    vision, side = model.vision_config, settings.max_image_size.longest_edge
    across, rest = divmod(side // vision.patch_size, model.scale_factor)
    if side != vision.image_size or rest or not across:
        raise ValueError("max_image_size must be the tower's image_size, and divide into whole tokens")
    return VisionPlan(
        processor=Idefics3Processor(
            longest_edge=settings.size.longest_edge,
            tile=Tile(side, side, across, across),
            splits=settings.do_image_splitting,
            resample=settings.resample,
        ),
        tower=Idefics3TowerPlan(
            **vision.plan_fields,
            output_size=model.text_config.hidden_size,
            normalization=settings.normalization,
            image_size=side,
            merged=model.scale_factor,
        ),
    )
