"""Idefics3's tower: SigLIP, whose neighbouring patches are joined and projected."""

from typing import ClassVar

from torch import Tensor

from saltgate.engine.vision.families.idefics3 import Idefics3TowerPlan
from saltgate.engine.vision.towers.base import Encoding, Tower, TowerBuilder
from saltgate.engine.vision.towers.siglip import Siglip

_PROJECTION = "model.connector.modality_projection.proj"


class Idefics3Tower(Tower):
    roots: ClassVar = {"model.vision_model": "post_layernorm.weight"}

    def __init__(self, plan: Idefics3TowerPlan, builder: TowerBuilder, root: str) -> None:
        self._merged = plan.merged
        self._across = plan.image_size // plan.patch_size // plan.merged
        self._encoder = Siglip(plan, builder, root, plan.image_size)
        joined_size = plan.hidden_size * plan.merged**2
        self._project = builder.weights.linear({_PROJECTION: plan.output_size}, joined_size)

    def encode(self, pixels: Tensor) -> Encoding:
        states = yield from self._encoder.encode(pixels)
        squares = states.view(self._across, self._merged, self._across, -1).transpose(1, 2)
        return self._project(squares.reshape(self._across**2, -1))
