"""The watchdog, with small programs in an engine's place."""

import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from harness.programs import wait_for
from saltgate.engine.process import watchdog
from saltgate.engine.process.watchdog import HungError, Watchdog

START = """
import os, signal, subprocess, sys, threading, time
def compute(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline: pass
def rank(code):
    return subprocess.Popen([sys.executable, "-S", "-c", code], stdout=subprocess.DEVNULL)
"""
STOPPED_RANK = "rank('import os, signal; os.kill(os.getpid(), signal.SIGSTOP)')"


@contextmanager
def watching(code):
    with subprocess.Popen([sys.executable, "-S", "-c", START + code], stdout=subprocess.PIPE) as process:
        dog = Watchdog(process.pid, process.stdout.fileno())
        try:
            yield dog, psutil.Process(process.pid)
        finally:
            dog.kill()


def watch(dog, step_seconds):
    while dog.read(step_seconds):
        pass


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(watchdog, "IDLE_SECONDS", 1)
    monkeypatch.setattr(watchdog, "_POLL_SECONDS", 0.1)


@pytest.mark.parametrize(
    ("code", "step_seconds", "cause"),
    [
        ("threading.Event().wait()", 60, "done nothing for"),
        ("compute(60)", 1.5, "one step has taken"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", 60, "stopped|done nothing"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", None, "stopped"),
    ],
    ids=["deadlock", "endless loop", "stopped", "stopped while loading"],
)
def test_a_hang_is_noticed(code, step_seconds, cause):
    with watching(code) as (dog, _), pytest.raises(HungError, match=cause):
        watch(dog, step_seconds)


@pytest.mark.parametrize(
    ("code", "step_seconds"),
    [
        ("compute(2)", 60),
        ("rank('import time\\nwhile time.process_time() < 2: pass').wait()", 60),
        ("time.sleep(2)", None),
    ],
    ids=["a step", "a rank's step", "a download"],
)
def test_long_work_is_no_hang(code, step_seconds):
    with watching(f"{code}; print('done')") as (dog, _):
        assert dog.read(step_seconds).startswith(b"done")


def test_a_rank_that_is_stopped_is_noticed_and_ended_while_the_engine_idles():
    code = f"{STOPPED_RANK}; time.sleep(0.5)\nwhile True: print(flush=True); time.sleep(0.02)"
    with watching(code) as (dog, engine):
        with pytest.raises(HungError, match="stopped"):
            watch(dog, 60)
        [rank] = engine.children()
    wait_for(lambda: not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE)
