"""What a tower must define, and the parts that vision transformers share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from saltgate.engine.kernels.layout import LayerNorm
from saltgate.engine.vision.plan import TowerPlan

if TYPE_CHECKING:
    from saltgate.engine.devices.placement import Placement
    from saltgate.engine.kernels.reference.kernels import NormedProduct, Product
    from saltgate.engine.weights.weights import Weights

Encoding = Generator[None, None, Tensor]
"""It pauses between layers, so `layers - 1` times, and returns the embeddings: [tokens, output size]."""


@dataclass(frozen=True)
class TowerBuilder:
    """The weights and kernels from which a tower is built. A tower is whole, on the first rank."""

    weights: Weights
    placement: Placement

    def layer_norm(self, name: str, size: int, epsilon: float) -> NormedProduct:
        """The layer norm of that name, which first adds an update to the residual."""
        weight, bias = (self.weights.vector(f"{name}.{part}", size) for part in ("weight", "bias"))
        kernels, norm = self.placement.kernels, LayerNorm(weight, bias, epsilon)
        return lambda residual, update: kernels.add_layer_norm(residual, update, norm)

    def floats(self, name: str, *shape: int) -> Tensor:
        """A tensor in the type of the activations."""
        return self.weights.floats(name, *shape).to(self.placement.activation_dtype)

    def exact_product(self, matrix: Tensor) -> Product:
        """A product that is never quantized, with a matrix of [outputs, inputs]."""
        return self.placement.kernels.dense_product(matrix.contiguous())


class Tower(ABC):
    """Turns a tile into embeddings, a layer at a time, so that other requests' steps can run in between."""

    roots: ClassVar[dict[str, str]]
    """Where checkpoints have the tower, each with a tensor by which that is told."""

    @abstractmethod
    def __init__(self, plan: Any, builder: TowerBuilder, root: str) -> None: ...

    @abstractmethod
    def encode(self, pixels: Tensor) -> Encoding:
        """Encodes normalized `pixels` of [3, height, width]. Nothing of one tile is kept in the tower."""


def patches_of(pixels: Tensor, plan: TowerPlan) -> Tensor:
    """A row for each patch, in reading order, with its columns in the order of a convolution's weights."""
    size = plan.patch_size
    return pixels.unfold(1, size, size).unfold(2, size, size).permute(1, 2, 0, 3, 4).flatten(2).flatten(0, 1)
