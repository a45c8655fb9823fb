"""Cores, NUMA nodes and containers' limits, read from made-up /sys and /proc trees."""

from functools import partial

import pytest

from saltgate.engine.devices import cgroups, machine, numa, topology


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def with_groups(root, memberships, files):
    write(root / "sys/fs/cgroup", files)
    return write(root, {"proc/self/cgroup": memberships})


def server(root, nodes, cores):
    """So many cores on each node, with two CPUs each, and a last node that has only memory."""
    total, files = nodes * cores, {f"node/node{nodes}/cpulist": ""}
    for node, first in enumerate(range(0, total, cores)):
        last = first + cores - 1
        files[f"node/node{node}/cpulist"] = f"{first}-{last},{total + first}-{total + last}"
    for cpu in range(2 * total):
        files[f"cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % total},{cpu % total + total}"
    return write(root, files)


def v1_quota(group, quota):
    return {f"cpu/{group}/cpu.cfs_quota_us": quota, f"cpu/{group}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("memberships", "files", "quota"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 2.5),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "max 100000"}, 2),
        ("0::/a/b", {"a/cpu.max": "800000 100000", "a/b/cpu.max": "25000 50000"}, 0.5),
        ("0::/a", {"other/cpu.max": "100000 100000"}, None),
        ("2:cpu,cpuacct:/docker/1f\n0::/", v1_quota(".", 400_000), 4),
        ("3:cpuset:/c\n2:cpu:/a/b", v1_quota("a", 300_000) | v1_quota("a/b", -1) | v1_quota("c", 1000), 3),
        ("1:pids:/", {}, None),
    ],
)
def test_the_cpu_quota_is_the_least_of_a_group_and_its_parents(tmp_path, memberships, files, quota):
    assert cgroups.cpu_quota(with_groups(tmp_path, memberships, files)) == quota


@pytest.mark.parametrize(
    ("memberships", "files"),
    [
        ("0::/a/b", {"a/memory.max": 4096, "a/b/memory.max": "max"}),
        (
            "4:memory:/a",
            {"memory/memory.limit_in_bytes": 2**63 - 4096, "memory/a/memory.limit_in_bytes": 4096},
        ),
    ],
)
def test_so_is_the_limit_on_memory(tmp_path, memberships, files):
    assert cgroups.memory_limit(with_groups(tmp_path, memberships, files)) == 4096


@pytest.mark.parametrize(
    ("cpus", "quota", "cores"),
    [
        (range(16), None, 8),
        ([0, 1, 8, 9], None, 2),
        ([0, 9, 2], 64, 3),
        (range(16), 2.5, 3),
        (range(16), 0.1, 1),
    ],
)
def test_the_usable_cores_are_physical_and_within_the_mask_and_quota(
    tmp_path, monkeypatch, cpus, quota, cores
):
    monkeypatch.setattr(machine.psutil, "LINUX", True)
    monkeypatch.setattr(machine, "usable_cpus", lambda: set(cpus))
    monkeypatch.setattr(cgroups, "cpu_quota", lambda: quota)
    monkeypatch.setattr(topology, "count_cores", partial(topology.count_cores, system=server(tmp_path, 2, 4)))
    assert machine.usable_cores() == cores


def test_a_system_that_reports_nothing_has_a_core_for_each_cpu_and_no_limits_or_nodes(tmp_path):
    assert topology.count_cores({0, 1, 2}, tmp_path) == 3
    assert cgroups.cpu_quota(tmp_path) is cgroups.memory_limit(tmp_path) is None
    assert numa.spread(3, {0, 1, 2}, tmp_path) == []


def test_threads_go_to_the_nodes_in_order_and_may_use_all_their_cpus(tmp_path):
    nodes = numa.spread(24, set(range(48)), server(tmp_path, 12, 2))
    assert nodes == [(node, 2, {2 * node, 2 * node + 1, 2 * node + 24, 2 * node + 25}) for node in range(12)]


@pytest.mark.parametrize(
    ("threads", "cpus", "shares"),
    [
        (8, range(2, 10), {0: 2, 1: 4, 2: 2}),  # in proportion to the cores that the mask leaves
        (8, [0, 1, 16, 17, 4, 5], {0: 4, 1: 4}),  # and not to their hyperthreads
        (4, range(4, 8), {}),  # one node needs no binding
        # Engines that each bound their odd threads would all crowd the same nodes.
        (7, range(32), {0: 1, 1: 1, 2: 1, 3: 1}),
        (3, range(32), {}),
    ],
)
def test_an_engine_loads_the_nodes_alike(tmp_path, threads, cpus, shares):
    nodes = numa.spread(threads, set(cpus), server(tmp_path, 4, 4))
    assert {one.node: one.threads for one in nodes} == shares
    assert all(one.cpus <= set(cpus) for one in nodes)
