"""Which CPUs share a core or a NUMA node, as Linux reports it."""

from collections.abc import Set
from pathlib import Path

SYSTEM = Path("/sys/devices/system")


def count_cores(cpus: Set[int], system: Path = SYSTEM) -> int:
    """The physical cores that `cpus` are on. One of which nothing is reported counts as a core."""
    files = (system / f"cpu/cpu{cpu}/topology/thread_siblings_list" for cpu in cpus)
    return len({file.read_text() if file.exists() else file for file in files})


def cpus_by_node(cpus: Set[int], system: Path = SYSTEM) -> dict[int, frozenset[int]]:
    """The `cpus` on each node that has any, in the order of the nodes."""
    found = {
        int(file.parent.name.removeprefix("node")): _parse_list(file.read_text()) & cpus
        for file in system.glob("node/node[0-9]*/cpulist")
    }
    return {node: own for node, own in sorted(found.items()) if own}


def _parse_list(text: str) -> frozenset[int]:
    """The numbers in a list such as `0-3,8`."""
    spans = (span.split("-") for span in text.replace(",", " ").split())
    return frozenset(number for span in spans for number in range(int(span[0]), int(span[-1]) + 1))
