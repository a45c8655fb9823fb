"""Gives the kinds of layer all that they need of torch, so that they need not import it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import accumulate
from typing import ParamSpec

import torch
from torch import Tensor

from saltgate.engine.devices.shard import Channels, Shard
from saltgate.engine.formats.kv import rotated_latents
from saltgate.engine.kernels.activations import ExpertActivation
from saltgate.engine.kernels.layout import RoutingRule
from saltgate.engine.kernels.reference.kernels import Kernels, Mixture, NormedProduct, Product
from saltgate.engine.models.rope import QueryGrowth, Rope
from saltgate.engine.models.rotations import LayerRotations, layer_rotations, query_factors
from saltgate.engine.offloading.budget import MatrixKind
from saltgate.engine.offloading.offloader import Offloader
from saltgate.engine.weights.outputs import Outputs, RowSubset
from saltgate.engine.weights.shards import WHOLE, MatrixShard
from saltgate.engine.weights.weights import Weights

_Inputs = ParamSpec("_Inputs")


@dataclass(frozen=True, kw_only=True)
class LayerBuilder:
    """The weights, kernels and model-wide settings from which one rank builds its layers."""

    weights: Weights
    kernels: Kernels
    offloader: Offloader | None
    shard: Shard
    all_reduce: Callable[[Tensor], None]
    device: torch.device
    max_length: int
    hidden_size: int
    norm_epsilon: float
    norm_offset: float
    _rotations: dict[tuple[Rope | None, int], LayerRotations] = field(default_factory=dict)
    _query_factors: dict[QueryGrowth, Tensor] = field(default_factory=dict)

    stack = staticmethod(torch.stack)
    routing_rule = RoutingRule
    as_cached = staticmethod(rotated_latents)

    def rows(self, *outputs: Channels) -> MatrixShard:
        """This rank's rows of a matrix whose `outputs` lie side by side."""
        if self.shard.size == 1:
            return WHOLE
        starts = accumulate((one.total for one in outputs), initial=0)
        rows = [torch.arange(own.start, own.stop) + at for (own, _), at in zip(outputs, starts, strict=False)]
        return MatrixShard(self.shard.suffix, rows=torch.cat(rows))

    def columns(self, inputs: Channels) -> MatrixShard:
        """This rank's columns of a matrix. Its product is then one term of a sum over the ranks."""
        return WHOLE if self.shard.size == 1 else MatrixShard(self.shard.suffix, columns=inputs.own)

    def loading(self, kind: MatrixKind) -> AbstractContextManager[None]:
        """A block for making products of this kind, by which they may be offloaded."""
        return self.offloader.loading(kind) if self.offloader else nullcontext()

    def mixture(
        self, count: int, load: Callable[[int], tuple[Product, Product]], activation: ExpertActivation
    ) -> Mixture:
        """Of `count` experts, for each of which `load` makes the products up and down."""
        if self.offloader:
            return self.offloader.mixture(count, load, activation)
        gate_ups, downs = zip(*map(load, range(count)), strict=True)
        return self.kernels.mixture(gate_ups, downs, activation)

    def all_reduced(self, sublayer: Callable[_Inputs, Tensor]) -> Callable[_Inputs, Tensor]:
        """Adds up the ranks' results, each of which comes from one rank's heads or columns."""
        if self.shard.size == 1:
            return sublayer
        exchange, all_reduce = self.kernels.exchange, self.all_reduce
        return lambda *inputs, **named: exchange(all_reduce, sublayer(*inputs, **named))

    def interleaved(self, matrix: str, parts: Sequence[str], heads: int, size: int) -> list[Outputs]:
        """Takes apart a matrix in which each head has `size` rows of each of the `parts` in turn."""
        total = heads * len(parts) * size
        rows = torch.arange(total).view(heads, len(parts), size).transpose(0, 1).flatten(1)
        return [{matrix: RowSubset(part, own, total)} for part, own in zip(parts, rows, strict=True)]

    def evens_then_odds(self, matrix: str, total: int) -> Outputs:
        """A matrix of `total` rows that come in pairs, as its pairs' first rows and then their second."""
        return {matrix: RowSubset("halves", torch.arange(total).view(-1, 2).T.flatten(), total)}

    def repeated(self, value: float, length: int) -> Tensor:
        return torch.full((length,), value, dtype=torch.float32, device=self.device)

    def of_each_head(self, matrix: str, part: str, rows: Sequence[int], heads: int, size: int) -> Outputs:
        """Some `rows`, in their order, of the `size` that each head has in a matrix."""
        picked = torch.arange(heads * size).view(heads, size)[:, rows].flatten()
        return {matrix: RowSubset(part, picked, heads * size)}

    def norm_weight(self, name: str, length: int) -> Tensor:
        """In float32, since the sum with an offset of 1 would lose most of a narrower weight's bits."""
        return self.weights.floats(f"{name}.weight", length) + self.norm_offset

    def norm(self, name: str, scale: float = 1) -> NormedProduct:
        """The RMS norm of that name, which first adds an update to the residual."""
        weight = scale * self.norm_weight(name, self.hidden_size)
        kernels, epsilon = self.kernels, self.norm_epsilon
        return lambda residual, update: kernels.add_rms_norm(residual, update, weight, epsilon)

    def after_norm(self, name: str, product: Product) -> NormedProduct:
        """`norm` followed by `product`, in one kernel where there is one."""
        return self.kernels.after_norm(product, self.norm_weight(name, self.hidden_size), self.norm_epsilon)

    def rotations(self, rope: Rope | None, head_size: int) -> LayerRotations:
        """RoPE's table, which layers with equal settings share."""
        if (rope, head_size) not in self._rotations:
            self._rotations[rope, head_size] = layer_rotations(rope, head_size, self.max_length, self.device)
        return self._rotations[rope, head_size]

    def query_factors(self, growth: QueryGrowth) -> Tensor:
        """What a query is multiplied by at each position, in a table that the layers share."""
        if growth not in self._query_factors:
            self._query_factors[growth] = query_factors(growth, self.max_length).to(self.device)
        return self._query_factors[growth]
