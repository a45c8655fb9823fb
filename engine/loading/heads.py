"""The formats and the cache of a draft head, of whichever kind."""

from dataclasses import replace

from saltgate.engine.devices.placement import Placement
from saltgate.engine.models.plan import ModelPlan


def head_placement(target: Placement) -> Placement:
    """A head is on rank 0, and quantized like its target. For int4, which needs calibrating, it is int8."""
    quantization = "int8" if target.quantization == "int4" else target.quantization
    return replace(target.unsharded(), quantization=quantization, published=None)


def head_block_bytes(plan: ModelPlan, block_size: int, placement: Placement) -> int:
    """What a head keeps for each of the target's blocks: its KV, and the states that it reads."""
    states = block_size * plan.hidden_size * placement.dtype.itemsize
    return sum(plan.page_bytes(block_size, placement.kv_formats).values()) + states
