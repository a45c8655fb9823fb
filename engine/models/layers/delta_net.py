"""Gated DeltaNet (Yang et al., 2024): linear attention, whose heads map keys to values by a matrix."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from saltgate.engine.devices.shard import Shard
from saltgate.engine.models.layers.base import Mixer, MixerForward, StateSpec, why_heads_do_not_split

if TYPE_CHECKING:
    from torch import Tensor

    from saltgate.engine.kernels.layout import StateBatch
    from saltgate.engine.models.builder import LayerBuilder


@dataclass(frozen=True, kw_only=True)
class DeltaNet(Mixer):
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of the convolution over queries, keys and values

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def cache(self) -> StateSpec:
        """The convolution's history, and the heads' matrices."""
        return StateSpec(((self.taps - 1, self.channels), (self.value_heads, self.key_size, self.value_size)))

    def weight_count(self, hidden_size: int) -> int:
        return hidden_size * (self.channels + 2 * self.value_heads * (self.value_size + 1))

    def why_not_split(self, ranks: int) -> str | None:
        return why_heads_do_not_split(
            ranks, self.value_heads, "DeltaNet value", self.key_heads, "DeltaNet key"
        )

    def sharded(self, shard: Shard) -> Self:
        count = shard.head_count
        return replace(self, value_heads=count(self.value_heads), key_heads=count(self.key_heads))

    def build(self, builder: LayerBuilder, layer: str, norm: str) -> MixerForward:
        name, hidden, heads = f"{layer}.linear_attn", builder.hidden_size, self.value_heads
        kernels, shard, weights = builder.kernels, builder.shard, builder.weights
        keys, values = shard.heads(self.key_heads, self.key_size), shard.heads(heads, self.value_size)
        channels, own_heads = builder.rows(keys, keys, values), shard.heads(heads)
        normed, epsilon = builder.norm(norm), builder.norm_epsilon
        to_qkv = weights.linear({f"{name}.in_proj_qkv": self.channels}, hidden, channels)
        gates = weights.linear({f"{name}.in_proj_z": values.total}, hidden, builder.rows(values))
        rate_rows = {f"{name}.in_proj_b": heads, f"{name}.in_proj_a": heads}
        rates = weights.unquantized(rate_rows, hidden, builder.rows(own_heads, own_heads))
        kernel = weights.floats(f"{name}.conv1d.weight", self.channels, 1, self.taps)
        taps = channels.of(kernel)[:, 0].T.contiguous()
        factors = -weights.floats(f"{name}.A_log", heads).exp()
        biases = weights.floats(f"{name}.dt_bias", heads)
        decays = builder.stack([builder.rows(own_heads).of(one) for one in (factors, biases)])
        head_norms = weights.vector(f"{name}.norm.weight", self.value_size).repeat(len(own_heads.own), 1)
        output = weights.linear({f"{name}.out_proj": hidden}, values.total, builder.columns(values))

        def forward(
            residual: Tensor, update: Tensor | None, state: list[Tensor], batch: StateBatch
        ) -> Tensor:
            x, (history, matrices) = normed(residual, update), state
            qkv = kernels.convolve(to_qkv(x), taps, history, batch)
            read = kernels.delta_rule(qkv, rates(x), decays, matrices, batch)
            read = kernels.norm_heads(read, head_norms, epsilon)
            return output(kernels.gate(gates(x), read, "silu"))

        return forward
