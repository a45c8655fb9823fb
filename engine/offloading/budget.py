"""How many bytes of weights leave a device. It imports no torch."""

import math
from collections.abc import Mapping
from decimal import ROUND_DOWN, Context
from typing import Literal, get_args

from saltgate.engine.errors import ModelError

GIB = 2**30

MatrixKind = Literal["experts", "feed_forward", "mixer"]
"""In the order in which they leave the device. A step reads only some experts, but all of the others."""


def offloaded_bytes(cpu_offload_gb: float, offloadable: int) -> int:
    """The bytes that the setting keeps off a device. Raises `ModelError` for more than the `offloadable`."""
    if cpu_offload_gb * GIB > offloadable:
        most = Context(prec=4, rounding=ROUND_DOWN).divide(offloadable, GIB)
        raise ModelError(
            f"cpu_offload_gb is {cpu_offload_gb:g}, but at most {most:f} GiB of this model's weights can be "
            "kept off each device: those of its layers' matrices"
        )
    return math.ceil(cpu_offload_gb * GIB)


def quotas(cpu_offload_gb: float, offloadable: Mapping[MatrixKind, int]) -> dict[MatrixKind, int]:
    """`offloaded_bytes`, divided among the kinds of matrix."""
    left, shares = offloaded_bytes(cpu_offload_gb, sum(offloadable.values())), {}
    for kind in get_args(MatrixKind):
        shares[kind] = min(left, offloadable[kind])
        left -= shares[kind]
    return shares
