"""Gemma 3: the image as one square tile, and with pan-and-scan some crops along its longer side."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple, Self

import msgspec
from PIL.Image import Image, Resampling

from saltgate.engine.vision.plan import TowerPlan, VisionPlan
from saltgate.engine.vision.processor import ImageLayout, Processor, Size, Tile
from saltgate.engine.vision.settings import Count, Json, ProcessorConfig, SiglipConfig

_START = "<start_of_image>"
_TOKEN = "<image_soft_token>"
_TILE = f"\n\n{_START}{_TOKEN}<end_of_image>\n\n"
_BEFORE_CROPS = f"Here is the original image {_TILE} and here are some crops to help you see better "


class PanAndScan(NamedTuple):
    least_ratio: float  # of the longer side to the shorter
    least_side: int
    most_crops: int

    def crops(self, size: Size) -> list[tuple[int, int, int, int]]:
        """The boxes of an image's crops. There are none if it is nearly square, or they would be small."""
        long, short = max(size), min(size)
        wanted = min(int(long / short + 0.5), long // self.least_side)
        step = math.ceil(long / min(max(wanted, 2), self.most_crops))
        if long / short < self.least_ratio or min(step, short) < self.least_side:
            return []
        bounds = [(start, min(start + step, long)) for start in range(0, long, step)]
        if size.width >= size.height:
            return [(left, 0, right, short) for left, right in bounds]
        return [(0, top, short, bottom) for top, bottom in bounds]


@dataclass(frozen=True, kw_only=True)
class Gemma3Processor(Processor):
    tile: Tile
    resample: Resampling
    pan_and_scan: PanAndScan | None

    marker = _START
    token = _TOKEN

    @property
    def largest_tile(self) -> Tile:
        return self.tile

    def at_low_detail(self) -> Self:
        return replace(self, pan_and_scan=None)

    def layout(self, size: Size) -> ImageLayout:
        crops = len(self._crops(size))
        text = _BEFORE_CROPS + " ".join([_TILE] * crops) if crops else _TILE
        return ImageLayout(text, [self.tile] * (1 + crops))

    def cut(self, image: Image) -> list[Image]:
        parts = [image, *map(image.crop, self._crops(Size(*image.size)))]
        return [part.resize((self.tile.width, self.tile.height), self.resample) for part in parts]

    def _crops(self, size: Size) -> list[tuple[int, int, int, int]]:
        return self.pan_and_scan.crops(size) if self.pan_and_scan else []


@dataclass(frozen=True, kw_only=True)
class Gemma3TowerPlan(TowerPlan):
    """SigLIP's encoder. The mean of each square of `pooled` by `pooled` patches is projected to one token."""

    image_size: int
    pooled: int


class _Size(msgspec.Struct, frozen=True):
    width: Count
    height: Count


class _ProcessorConfig(ProcessorConfig, frozen=True, kw_only=True):
    resample: Resampling = Resampling.BILINEAR
    size: _Size = _Size(224, 224)
    do_pan_and_scan: bool = False
    pan_and_scan_min_ratio_to_activate: float = 1.2
    pan_and_scan_min_crop_size: Count = 256
    pan_and_scan_max_num_crops: Annotated[int, msgspec.Meta(ge=1, le=64)] = 4


class _TextConfig(msgspec.Struct, frozen=True):
    hidden_size: Count = 2304


class _Config(msgspec.Struct, frozen=True):
    text_config: _TextConfig = _TextConfig()
    vision_config: SiglipConfig = SiglipConfig()
    mm_tokens_per_image: Count = 256


def plan(config: Json, processor_config: Json) -> VisionPlan:
    model, settings = msgspec.convert(config, _Config), msgspec.convert(processor_config, _ProcessorConfig)
    vision, across = model.vision_config, math.isqrt(model.mm_tokens_per_image)
    side = vision.image_size
    if settings.size != _Size(side, side):
        raise ValueError("the processor's size must be the tower's image_size")
    pooled, rest = divmod(side // vision.patch_size, across)
    if across**2 != model.mm_tokens_per_image or rest or not pooled:
        raise ValueError("mm_tokens_per_image must be a square into which the tower's patches divide")
    pan_and_scan = PanAndScan(
        settings.pan_and_scan_min_ratio_to_activate,
        settings.pan_and_scan_min_crop_size,
        settings.pan_and_scan_max_num_crops,
    )
    return VisionPlan(
        processor=Gemma3Processor(
            tile=Tile(side, side, across, across),
            resample=settings.resample,
            pan_and_scan=pan_and_scan if settings.do_pan_and_scan else None,
        ),
        tower=Gemma3TowerPlan(
            **vision.plan_fields,
            output_size=model.text_config.hidden_size,
            normalization=settings.normalization,
            image_size=side,
            pooled=pooled,
        ),
        is_bidirectional=True,
    )
