"""Gemma 3's tower: SigLIP, whose neighbouring patches are averaged, normed and projected."""

from typing import ClassVar

from torch import Tensor

from saltgate.engine.vision.families.gemma3 import Gemma3TowerPlan
from saltgate.engine.vision.towers.base import Encoding, Tower, TowerBuilder
from saltgate.engine.vision.towers.siglip import Siglip


class Gemma3Tower(Tower):
    roots: ClassVar = {
        f"{outer}vision_tower{inner}": "post_layernorm.weight"
        for outer in ("", "model.")
        for inner in (".vision_model", "")
    }

    def __init__(self, plan: Gemma3TowerPlan, builder: TowerBuilder, root: str) -> None:
        hidden, projector = plan.hidden_size, f"{root.partition('vision_tower')[0]}multi_modal_projector"
        self._pooled = plan.pooled
        self._across = plan.image_size // plan.patch_size // plan.pooled
        self._encoder = Siglip(plan, builder, root, plan.image_size)
        norm = builder.weights.floats(f"{projector}.mm_soft_emb_norm.weight", hidden) + 1
        matrix = builder.floats(f"{projector}.mm_input_projection_weight", hidden, plan.output_size)
        kernels = builder.placement.kernels
        self._project = kernels.after_norm(builder.exact_product(matrix.T), norm, plan.norm_epsilon)

    def encode(self, pixels: Tensor) -> Encoding:
        states = yield from self._encoder.encode(pixels)
        squares = states.view(self._across, self._pooled, self._across, self._pooled, -1)
        return self._project(squares.mean((1, 3)).flatten(0, 1), None)
