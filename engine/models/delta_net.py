import torch
from torch import Tensor

from engine.kernels.layout import StateBatch
from engine.models.parts import Batches, LayerCache, Parts, States
from engine.models.plan import DeltaNet
from engine.placement import Placement


class DeltaNetBlock:
    """Gated DeltaNet (Yang et al., 2024): each head keeps a matrix that maps keys to values."""

    def __init__(self, plan: DeltaNet, parts: Parts, layer: str, norm: str) -> None:
        shard = parts.shard
        self.plan = shard.of_delta_net(plan)
        self._kernels = parts.kernels
        self._epsilon = parts.plan.norm_epsilon
        name, hidden, heads = f"{layer}.linear_attn", parts.plan.hidden_size, plan.value_heads
        weights = parts.weights
        keys, values = shard.heads(plan.key_heads, plan.key_size), shard.heads(heads, plan.value_size)
        channels, own_heads = shard.rows(keys, keys, values), shard.heads(heads)
        self._norm = parts.norm(norm)
        self._qkv = weights.linear({f"{name}.in_proj_qkv": plan.channels}, hidden, channels)
        self._gates = weights.linear({f"{name}.in_proj_z": plan.values}, hidden, shard.rows(values))
        rates = {f"{name}.in_proj_b": heads, f"{name}.in_proj_a": heads}
        self._rates = weights.unquantized(rates, hidden, shard.rows(own_heads, own_heads))
        taps = weights.floats(f"{name}.conv1d.weight", plan.channels, 1, plan.taps)
        self._taps = channels.of(taps)[:, 0].T.contiguous()
        decays = -weights.floats(f"{name}.A_log", heads).exp(), weights.floats(f"{name}.dt_bias", heads)
        self._decays = torch.stack([shard.rows(own_heads).of(one) for one in decays])
        head_norm = weights.vector(f"{name}.norm.weight", plan.value_size)
        self._head_norms = head_norm.repeat(self.plan.value_heads, 1)
        self._output = weights.linear({f"{name}.out_proj": hidden}, plan.values, shard.columns(values))

    def allocate(self, pages: int, block_size: int, placement: Placement) -> States:
        return States(*(torch.empty(pages, *one, device=placement.device) for one in self.plan.state_shapes))

    def __call__(
        self, residual: Tensor, update: Tensor | None, states: LayerCache, batches: Batches
    ) -> Tensor:
        kernels, batch = self._kernels, batches[self.plan.cache]
        assert isinstance(states, States)
        assert isinstance(batch, StateBatch)
        x = self._norm(residual, update)
        qkv = kernels.convolve(self._qkv(x), self._taps, states.history, batch)
        read = kernels.delta_rule(qkv, self._rates(x), self._decays, states.matrices, batch)
        normed = kernels.norm_heads(read, self._head_norms, self._epsilon)
        return self._output(kernels.gate(self._gates(x), normed, "silu"))
