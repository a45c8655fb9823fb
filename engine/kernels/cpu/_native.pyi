"""The extension built from native/. Arguments named after tensors are their addresses."""

from enum import Enum

PANEL_WIDTH: int

def instruction_sets() -> list[str]: ...

class Element(Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2

class PagedKV:
    def __init__(
        self, keys: int, values: int, element: Element, kv_heads: int, block_size: int, head_size: int, /
    ) -> None: ...

class Batch:
    def __init__(
        self,
        positions: int,
        slots: int,
        query_starts: int,
        block_tables: int,
        tokens: int,
        sequences: int,
        table_width: int,
        /,
    ) -> None: ...

class PackedWeights:
    def __init__(self, panels: int, scales: int, sums: int, outputs: int, depth: int, /) -> None: ...

class Recording: ...

class Kernels:
    def __init__(self, instruction_set: str, threads: int, /) -> None: ...
    def record_into(self, recording: Recording | None, /) -> None: ...
    def replay(self, recording: Recording, /) -> None: ...
    def add_rms_norm(
        self, residual: int, update: int, weight: int, epsilon: float, rows: int, width: int, output: int, /
    ) -> None: ...
    def silu_gate(self, gate_up: int, rows: int, width: int, output: int, /) -> None: ...
    def int8_product(self, weights: PackedWeights, x: int, rows: int, output: int, /) -> None: ...
    def bfloat16_product(
        self, panels: int, outputs: int, depth: int, x: int, rows: int, output: int, /
    ) -> None: ...
    def rope_and_store(
        self, qkv: int, rotations: int, heads: int, kv: PagedKV, batch: Batch, queries: int, /
    ) -> None: ...
    def attention(
        self, queries: int, heads: int, kv: PagedKV, batch: Batch, scale: float, output: int, /
    ) -> None: ...
