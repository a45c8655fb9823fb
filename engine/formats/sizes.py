"""How much memory the formats take, by their names. It imports no torch."""

from typing import Literal, NamedTuple

LEAST_GROUP = 32  # columns that share a scale; the kernels take no fewer
MXFP4_GROUP = 32
WIDEST_FP8_GROUP = 128
INT4_WEIGHT_BYTES = 0.55  # with its scales and zeros

_BITS = {
    "float32": 32,
    "float16": 16,
    "bfloat16": 16,
    "fp8": 8,
    "int8": 8,
    "int4": 4,
    "block-fp8": 8,
    "mxfp4": 4,
}


class PublishedFormat(NamedTuple):
    """A format that only checkpoints come in. It holds the matrices that their publisher quantized."""

    name: Literal["block-fp8", "mxfp4"]
    weight_bytes: float  # with its scales
    is_for_experts_only: bool = False


def bytes_of_a_weight(quantization: str, float_bytes: int) -> float:
    return {"none": float_bytes, "int4": INT4_WEIGHT_BYTES}.get(quantization, 1)


class KVFormats(NamedTuple):
    keys: str
    values: str


def value_bytes(quantization: str, float_bytes: int) -> float:
    """The size of one weight, without its share of the scales."""
    return float_bytes if quantization == "none" else _BITS[quantization] / 8


def head_bytes(head_size: int, name: str) -> int:
    """The size of one head's key or value in the KV cache. A quantized one has a float32 scale too."""
    return head_size * _BITS[name] // 8 + (4 if _BITS[name] <= 8 else 0)
