"""Shares an engine's threads among NUMA nodes."""

from collections.abc import Set
from pathlib import Path

from saltgate.engine.devices import topology
from saltgate.engine.kernels.layout import NodeThreads


def spread(threads: int, cpus: Set[int], system: Path = topology.SYSTEM) -> list[NodeThreads]:
    """The threads to bind to each node of `cpus`, in proportion to its cores. With one node, none.

    A thread may use any CPU of its node, and those that do not divide evenly are not bound at all. So every
    engine loads the nodes alike, and several on one machine need not agree on who takes which cores.
    """
    nodes = topology.cpus_by_node(cpus, system)
    cores = {node: topology.count_cores(own, system) for node, own in nodes.items()}
    shares = (
        NodeThreads(node, threads * cores[node] // sum(cores.values()), own) for node, own in nodes.items()
    )
    bound = [share for share in shares if share.threads]
    return bound if len(bound) > 1 else []
