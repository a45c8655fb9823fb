"""How a model takes images, without torch. A family reads this from a checkpoint, and `towers` builds it."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from saltgate.engine.vision.processor import Processor, Tile

_FLOAT_BYTES = 4


class Normalization(NamedTuple):
    """A channel's byte becomes `(byte * scale - mean) / deviation`."""

    scale: float
    means: tuple[float, ...]
    deviations: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class TowerPlan:
    """A vision transformer, and its projection into the text model. Each family has a subclass.

    A token's embedding has `output_size` columns. If that is several times the text model's hidden size, the
    first part is the embedding, and each further one is added to the token after one more decoder layer.
    """

    hidden_size: int
    inner_size: int
    layers: int
    heads: int
    patch_size: int
    norm_epsilon: float
    output_size: int
    normalization: Normalization
    activation: Literal["silu", "gelu", "gelu_erf"] = "gelu"

    def __post_init__(self) -> None:
        if self.hidden_size % self.heads:
            raise ValueError("the tower's hidden size must be a multiple of its number of heads")

    @property
    def layer_weights(self) -> int:
        return self.hidden_size * (4 * self.hidden_size + 2 * self.inner_size)

    @property
    def projection_weights(self) -> int:
        return self.hidden_size * self.output_size

    def weight_bytes(self, quantization: str, float_bytes: int) -> int:
        """The memory for its weights, which are int8 if the text model's are quantized at all."""
        count = self.layers * self.layer_weights + self.projection_weights
        return count * float_bytes if quantization == "none" else count

    def patches(self, tile: Tile) -> int:
        return (tile.width // self.patch_size) * (tile.height // self.patch_size)

    def layer_multiplications(self, tile: Tile) -> int:
        patches = self.patches(tile)
        return patches * (self.layer_weights + 2 * patches * self.hidden_size)

    def held_bytes(self, tile: Tile) -> int:
        """The most that a tile takes between steps: its states between two layers, and its embeddings."""
        return _FLOAT_BYTES * (2 * self.patches(tile) * self.hidden_size + tile.tokens * self.output_size)

    def working_bytes(self, tile: Tile, float_bytes: int) -> int:
        """The most that a tile takes within a layer."""
        return float_bytes * self.patches(tile) * (6 * self.hidden_size + 3 * self.inner_size)


@dataclass(frozen=True, kw_only=True)
class VisionPlan:
    processor: Processor
    tower: TowerPlan
    is_bidirectional: bool = False  # a tile's tokens all attend to each other, so one step computes them
    has_grid_positions: bool = False  # RoPE has axes for a tile's rows and columns
