"""The extension built from native/. Arguments named after tensors are their addresses."""

from collections.abc import Sequence
from enum import Enum
from typing import TypeAlias

PANEL_WIDTH: int

def instruction_sets() -> list[str]: ...
def fault_of(instruction_set: str, /) -> str | None: ...

class Element(Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2
    fp8 = 3
    int8 = 4
    int4 = 5

class Activation(Enum):
    silu = 0
    gelu = 1
    gelu_erf = 2
    sigmoid = 3

class Heads:
    def __init__(self, data: int, scales: int, element: Element, /) -> None: ...

class PagedKV:
    def __init__(
        self, keys: Heads, values: Heads, kv_heads: int, block_size: int, head_size: int, latent_size: int, /
    ) -> None: ...

class Batch:
    def __init__(
        self,
        positions: int,
        rope_positions: int,
        last_visible: int,
        slots: int,
        query_starts: int,
        block_tables: int,
        tokens: int,
        sequences: int,
        table_width: int,
        /,
    ) -> None: ...

class StateBatch:
    def __init__(
        self, query_starts: int, sources: int, targets: int, tokens: int, sequences: int, /
    ) -> None: ...

class DeltaStates:
    def __init__(self, data: int, key_heads: int, heads: int, key_size: int, value_size: int, /) -> None: ...

class RoutingRule:
    def __init__(
        self,
        experts: int,
        is_sigmoid: bool,
        renormalizes: bool,
        groups: int,
        chosen_groups: int,
        corrections: int,
        scales: int,
        /,
    ) -> None: ...

class Routing:
    def __init__(self, experts: int, weights: int, tokens: int, chosen: int, /) -> None: ...

class Int8Weights:
    def __init__(self, panels: int, scales: int, sums: int, outputs: int, depth: int, /) -> None: ...
    def with_biases(self, biases: int, /) -> Int8Weights: ...

class Int4Weights:
    def __init__(self, panels: int, grids: int, outputs: int, depth: int, group: int, /) -> None: ...
    @staticmethod
    def of_mxfp4(panels: int, exponents: int, outputs: int, depth: int, group: int, /) -> Int4Weights: ...

class FloatWeights:
    def __init__(self, panels: int, scales: int, outputs: int, depth: int, group: int, /) -> None: ...

_Weights: TypeAlias = Int8Weights | Int4Weights | FloatWeights

class ExpertMatrix:
    def __init__(self, weights: _Weights, biases: int, /) -> None: ...

class ClampedSwiglu:
    def __init__(self, alpha: float, limit: float, /) -> None: ...

class Experts:
    def __init__(
        self,
        gate_ups: Sequence[ExpertMatrix],
        downs: Sequence[ExpertMatrix],
        activation: Activation | ClampedSwiglu,
        /,
    ) -> None: ...

class HeadMatrices:
    def __init__(self, weights: Sequence[_Weights], inputs: int, /) -> None: ...

class Rows:
    @staticmethod
    def plain(x: int, count: int, width: int, /) -> Rows: ...
    @staticmethod
    def gated(gate_up: int, count: int, width: int, activation: Activation, /) -> Rows: ...
    @staticmethod
    def normed(
        residual: int, count: int, width: int, update: int, weight: int, epsilon: float, /
    ) -> Rows: ...

class Recording: ...

def interleave(start: int, size: int, nodes: list[int], /) -> None: ...

class NodeThreads:
    def __init__(self, threads: int, cpus: list[int], /) -> None: ...

class Kernels:
    def __init__(self, instruction_set: str, threads: int, nodes: list[NodeThreads] = ..., /) -> None: ...
    def count_tasks(self, recording: Recording, /) -> list[int]: ...
    def record_into(self, recording: Recording | None, /) -> None: ...
    def replay(self, recording: Recording, /) -> None: ...
    def add_rms_norm(
        self, residual: int, update: int, weight: int, epsilon: float, rows: int, width: int, output: int, /
    ) -> None: ...
    def add_bias(self, x: int, bias: int, rows: int, width: int, /) -> None: ...
    def add_and_scale(self, residual: int, update: int, factor: float, rows: int, width: int, /) -> None: ...
    def scale_rows(self, x: int, factors: int, indices: int, rows: int, width: int, /) -> None: ...
    def copy_columns(
        self, x: int, stride: int, rows: int, width: int, output: int, output_stride: int, /
    ) -> None: ...
    def norm_heads(
        self, x: int, weights: int, epsilon: float, rows: int, width: int, heads: int, head_size: int, /
    ) -> None: ...
    def gate(
        self,
        gates: int,
        values: int,
        activation: Activation,
        rows: int,
        width: int,
        stride: int,
        output: int,
        /,
    ) -> None: ...
    def product(self, weights: _Weights, x: Rows, output: int, /) -> None: ...
    def draw(self, logits: int, rows: int, stride: int, size: int, draws: int, tokens: int, /) -> None: ...
    def rope_and_store(
        self, qkv: int, rotations: int, turned: int, heads: int, kv: PagedKV, batch: Batch, queries: int, /
    ) -> None: ...
    def rope_queries(
        self, x: int, rotations: int, turned: int, heads: int, kv: PagedKV, batch: Batch, queries: int, /
    ) -> None: ...
    def store_latents(self, compressed: int, rotations: int, kv: PagedKV, batch: Batch, /) -> None: ...
    def head_product(self, matrices: HeadMatrices, x: int, rows: int, output: int, /) -> None: ...
    def attention(
        self,
        queries: int,
        latent_queries: int,
        heads: int,
        kv: PagedKV,
        batch: Batch,
        scale: float,
        window: int,
        sinks: int,
        output: int,
        /,
    ) -> None: ...
    def add_layer_norm(
        self,
        residual: int,
        update: int,
        weight: int,
        bias: int,
        epsilon: float,
        rows: int,
        width: int,
        output: int,
        /,
    ) -> None: ...
    def activate(self, x: int, activation: Activation, rows: int, width: int, output: int, /) -> None: ...
    def rope_heads(
        self, x: int, rotations: int, turned: int, rows: int, width: int, heads: int, head_size: int, /
    ) -> None: ...
    def mlp(self, up: _Weights, activation: Activation, down: _Weights, x: Rows, output: int, /) -> None: ...
    def packed_attention(
        self,
        qkv: int,
        starts: int,
        sequences: int,
        heads: int,
        kv_heads: int,
        head_size: int,
        scale: float,
        is_causal: bool,
        output: int,
        /,
    ) -> None: ...
    def route(self, logits: int, rule: RoutingRule, routing: Routing, /) -> None: ...
    def add_gated(self, total: int, x: int, logits: int, rows: int, width: int, /) -> None: ...
    def count_experts(self, routing: Routing, count: int, counters: int, /) -> None: ...
    def mix(self, experts: Experts, x: int, routing: Routing, output: int, /) -> None: ...
    def convolve(
        self,
        x: int,
        taps: int,
        tap_count: int,
        channels: int,
        history: int,
        batch: StateBatch,
        output: int,
        /,
    ) -> None: ...
    def delta_rule(
        self, qkv: int, rates: int, decays: int, states: DeltaStates, batch: StateBatch, output: int, /
    ) -> None: ...
