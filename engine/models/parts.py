"""What the blocks of a model are built from, and what they are given in a step."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, ParamSpec

from torch import Tensor

from engine.distributed.shards import Shard
from engine.kernels.layout import Batch, PagedKV, StateBatch
from engine.kernels.reference import Kernels, NormedProduct, Product
from engine.models.plan import CacheKind, ModelPlan, Rope
from engine.models.rope import rotation_table
from engine.placement import Placement
from engine.weights.weights import Weights

_Inputs = ParamSpec("_Inputs")


class States(NamedTuple):
    """A recurrent layer's cache. Both have a row for each slot."""

    history: Tensor
    matrices: Tensor


LayerCache = PagedKV | States
Batches = dict[CacheKind, Batch | StateBatch]


@dataclass(frozen=True)
class Parts:
    plan: ModelPlan
    weights: Weights
    placement: Placement
    max_length: int
    _rotations: dict[tuple[Rope, int], Tensor] = field(default_factory=dict)

    @property
    def kernels(self) -> Kernels:
        return self.placement.kernels

    @property
    def shard(self) -> Shard:
        return self.placement.shard

    def added_up(self, block: Callable[_Inputs, Tensor]) -> Callable[_Inputs, Tensor]:
        """On each rank a block gives the part of its result that comes from that rank's heads or columns."""
        if self.shard.size == 1:
            return block
        exchange, add_up = self.kernels.exchange, self.placement.group.add_up
        return lambda *inputs, **named: exchange(add_up, block(*inputs, **named))

    def norm_weight(self, name: str, length: int) -> Tensor:
        return self.weights.vector(f"{name}.weight", length) + self.plan.norm_offset

    def norm(self, name: str) -> NormedProduct:
        weight, kernels = self.norm_weight(name, self.plan.hidden_size), self.kernels
        epsilon = self.plan.norm_epsilon
        return lambda residual, update: kernels.add_rms_norm(residual, update, weight, epsilon)

    def after_norm(self, name: str, product: Product) -> NormedProduct:
        weight = self.norm_weight(name, self.plan.hidden_size)
        return self.kernels.after_norm(product, weight, self.plan.norm_epsilon)

    def rotations(self, rope: Rope, head_size: int) -> Tensor:
        """Layers share them."""
        if (rope, head_size) not in self._rotations:
            table = rotation_table(rope, head_size, self.max_length)
            self._rotations[rope, head_size] = table.to(self.placement.device)
        return self._rotations[rope, head_size]
