import torch
from torch import Tensor

from engine.kernels.layout import Batch, KVShape, PagedKV
from engine.models.parts import Batches, LayerCache, Parts
from engine.models.plan import Attention
from engine.placement import Placement
from engine.weights.weights import Outputs, SomeRows


class AttentionBlock:
    def __init__(self, plan: Attention, parts: Parts, layer: str, norm: str) -> None:
        shard = parts.shard
        self.plan = shard.of_attention(plan)
        self._kernels = parts.kernels
        self._epsilon = parts.plan.norm_epsilon
        self._rotations = parts.rotations(plan.rope, plan.head_size)
        name, hidden, linear = f"{layer}.self_attn", parts.plan.hidden_size, parts.weights.linear
        query, key = plan.heads * plan.head_size, plan.kv_heads * plan.head_size
        outputs: Outputs = {f"{name}.q_proj": query, f"{name}.k_proj": key, f"{name}.v_proj": key}
        own_query, own_key = (shard.heads(count, plan.head_size) for count in (plan.heads, plan.kv_heads))
        self._gates = None
        if plan.is_gated:
            queries, gates = torch.arange(2 * query).view(plan.heads, 2, -1).transpose(0, 1).flatten(1)
            outputs = {**outputs, f"{name}.q_proj": SomeRows("queries", queries, 2 * query)}
            of_gates = {f"{name}.q_proj": SomeRows("gates", gates, 2 * query)}
            self._gates = parts.after_norm(
                norm, linear(of_gates, hidden, shard.rows(own_query), bias=plan.has_bias)
            )
        rows, columns = shard.rows(own_query, own_key, own_key), shard.columns(own_query)
        self._qkv = parts.after_norm(norm, linear(outputs, hidden, rows, bias=plan.has_bias))
        self._output = linear({f"{name}.o_proj": hidden}, query, columns, bias=plan.has_output_bias)
        self._head_norms = None
        if plan.has_head_norms:
            of_query, of_key = (parts.norm_weight(f"{name}.{one}_norm", plan.head_size) for one in "qk")
            self._head_norms = torch.stack([of_query] * self.plan.heads + [of_key] * self.plan.kv_heads)

    def allocate(self, pages: int, block_size: int, placement: Placement) -> PagedKV:
        shape = KVShape(pages, self.plan.kv_heads, block_size, self.plan.head_size)
        return self._kernels.allocate_kv(shape, placement.kv_types, placement.device)

    def __call__(self, residual: Tensor, update: Tensor | None, kv: LayerCache, batches: Batches) -> Tensor:
        kernels, batch = self._kernels, batches[self.plan.cache]
        assert isinstance(kv, PagedKV)
        assert isinstance(batch, Batch)
        qkv = self._qkv(residual, update)
        if self._head_norms is not None:
            kernels.norm_heads(qkv, self._head_norms, self._epsilon)
        queries = kernels.rope_and_store(qkv, self._rotations, kv, batch)
        attended = kernels.attention(queries, kv, batch, self.plan.scale, self.plan.window)
        if self._gates:
            attended = kernels.gate(self._gates(residual, None), attended, "sigmoid")
        return self._output(attended)
