"""The thread pool's way of sharing tasks, on the simulated cores of stealing_model.cpp."""

import json
import math
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.sweeps import sized

SCHEDULES = ["lockstep", "jittery", "preempted", "one_absent", "half_absent", "alone"]


@pytest.fixture(scope="module")
def simulate(pytestconfig, tmp_path_factory, missing):
    if not shutil.which("g++"):
        missing("A C++ compiler", "apt-get install g++")
    source, program = Path(__file__).with_name("stealing_model.cpp"), tmp_path_factory.mktemp("model") / "run"
    native = pytestconfig.rootpath / "engine/kernels/cpu/native"
    subprocess.run(["g++", "-std=c++17", "-O1", "-I", native, source, "-o", program], check=True)

    def run(schedule, threads, tasks, node_threads=None):
        arguments = map(str, [threads, tasks, node_threads or threads, schedule])
        return json.loads(subprocess.run([program, *arguments], check=True, stdout=subprocess.PIPE).stdout)

    return run


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_traffic_of_a_job_grows_as_n_log_n(simulate, schedule):
    for threads in (2, 16, 64, *sized([], thorough=[256])):
        assert simulate(schedule, threads, 2 * threads)["transfers"] <= 4 * threads * math.log2(2 * threads)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_each_task_is_done_once_and_a_node_does_its_own_first(simulate, schedule):
    for threads, tasks, node_threads in [(7, 2, 7), (7, 45, 3), (18, 11, 6), (18, 100, 6), (64, 130, 32)]:
        assert simulate(schedule, threads, tasks, node_threads)["remote_too_early"] == 0


@pytest.mark.parametrize(("schedule", "most"), [("lockstep", 8), ("one_absent", 9), ("half_absent", 16)])
def test_the_tasks_of_absent_threads_are_spread_over_the_others(simulate, schedule, most):
    assert simulate(schedule, 64, 8 * 64)["most_by_one"] == most


def test_no_task_leaves_its_node_while_all_threads_keep_pace(simulate):
    assert simulate("lockstep", 48, 480, 16)["remote"] == 0
    assert simulate("half_absent", 48, 480, 24)["remote"] > 0
