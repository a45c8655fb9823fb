"""The system calls that bind threads and place memory. Two CPUs of one node stand in for two nodes."""

import ctypes
import mmap
import os
import re
from collections import Counter
from pathlib import Path

import pytest
import torch

from saltgate.engine.devices import machine, topology
from saltgate.engine.formats.int8 import to_int8
from saltgate.engine.formats.kv import KVTypes
from saltgate.engine.kernels.cpu.memory import HugePages
from saltgate.engine.kernels.layout import KVShape, NodeThreads
from tests.support.kernels import cpu_kernels

THREADS = Path("/proc/self/task")


@pytest.fixture
def nodes():
    if not (found := topology.cpus_by_node(machine.usable_cpus())):
        pytest.skip("this system reports no NUMA node")
    node, cpus = next(iter(found.items()))
    return [NodeThreads(node, 2, frozenset({min(cpus)})), NodeThreads(node, 3, frozenset({max(cpus)}))]


def test_helpers_are_bound_to_their_nodes_and_the_caller_is_not(nodes, missing):
    allowed, before = os.sched_getaffinity(0), set(THREADS.iterdir())
    kernels = cpu_kernels("portable", missing, 7, nodes)
    masks = Counter(frozenset(os.sched_getaffinity(int(one.name))) for one in set(THREADS.iterdir()) - before)
    assert masks >= Counter([frozenset(allowed), *2 * [nodes[0].cpus], *3 * [nodes[1].cpus]])
    kernels.int8_product(to_int8(torch.ones(64, 64)))
    assert os.sched_getaffinity(0) == allowed


@pytest.mark.parametrize(("rows", "outputs"), [(1, 33), (100, 70), (200, 1000)])
def test_products_are_the_same_on_several_nodes(nodes, missing, rows, outputs):
    weight, x = to_int8(torch.randn(outputs, 4096)), torch.randn(rows, 4096)
    alone, bound = cpu_kernels("portable", missing, 1), cpu_kernels("portable", missing, 7, nodes)
    assert torch.equal(bound.int8_product(weight)(x), alone.int8_product(weight)(x))


def test_each_nodes_panels_are_first_written_from_its_cpus(nodes, monkeypatch):
    memory, panels = HugePages(6, nodes), torch.ones(12, mmap.PAGESIZE, dtype=torch.uint8)
    start = memory.copy_of(panels).data_ptr() + panels.nbytes
    set_affinity, first_writers = os.sched_setaffinity, {}

    def note_pages_and_move(thread, cpus):
        resident = ctypes.create_string_buffer(len(panels))
        ctypes.CDLL(None).mincore(ctypes.c_void_p(start), ctypes.c_size_t(panels.nbytes), resident)
        for page in (page for page, flags in enumerate(resident.raw) if flags & 1):
            first_writers.setdefault(page, os.sched_getaffinity(0))
        set_affinity(thread, cpus)

    monkeypatch.setattr(os, "sched_setaffinity", note_pages_and_move)
    assert torch.equal(memory.copy_of(panels), panels)
    assert first_writers == {page: nodes[page >= 6].cpus for page in range(2, 12)}


def test_the_kv_cache_is_in_huge_pages_that_are_taken_only_when_written(nodes, missing):
    if not Path("/sys/kernel/mm/transparent_hugepage").exists():
        pytest.skip("this system has no huge pages")
    kernels, types = cpu_kernels("portable", missing, 1), KVTypes(torch.float32, torch.float32)
    cache = kernels.allocate_kv(KVShape(999, 2, 16, 64), types, torch.device("cpu"))
    mappings = Path("/proc/self/smaps").read_text()
    for data, _ in (cache.keys, cache.values):
        assert data.data_ptr() % 2**21 == 0
        own = re.search(rf"^{data.data_ptr():x}-.*?^Rss: +(\d+).*?^VmFlags: (.*?)$", mappings, re.M | re.S)
        assert own[1] == "0"
        assert "hg" in own[2].split()


def test_the_kv_cache_is_interleaved(nodes, missing):
    if "Seccomp:\t2" in Path("/proc/self/status").read_text():
        pytest.skip("a container's filter of system calls may refuse mbind")
    kernels, types = cpu_kernels("portable", missing, 7, nodes), KVTypes(torch.float32, torch.float32)
    cache = kernels.allocate_kv(KVShape(999, 2, 16, 64), types, torch.device("cpu"))
    lines = (line.split() for line in Path("/proc/self/numa_maps").read_text().splitlines())
    policies = {int(start, 16): policy for start, policy, *_ in lines}
    for data, _ in (cache.keys, cache.values):
        middle = data.data_ptr() + data.nbytes // 2
        assert policies[max(start for start in policies if start <= middle)] == f"interleave:{nodes[0].node}"
