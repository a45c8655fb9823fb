"""How many bytes of weights leave a device. It imports no torch."""

import math

from saltgate.engine.errors import ModelError

GIB = 2**30


def offloaded_bytes(cpu_offload_gb: float, offloadable: int) -> int:
    """The bytes that the setting keeps off a device. Raises `ModelError` for more than the `offloadable`."""
    if cpu_offload_gb * GIB > offloadable:
        most = math.floor(offloadable / GIB * 1000) / 1000
        raise ModelError(
            f"cpu_offload_gb is {cpu_offload_gb:g}, but at most {most:g} GiB of this model's weights can be "
            "kept off each device: those of its layers' matrices"
        )
    return math.ceil(cpu_offload_gb * GIB)
