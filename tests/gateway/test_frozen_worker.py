import signal
import subprocess
import sys
from decimal import Decimal

import psutil
import pytest

from benchmarks.servers import answers
from harness.programs import wait_for
from saltgate.gateway.server import watchdog
from tests.support.commands import said
from tests.support.server import serve_upstream


def test_a_frozen_worker_is_replaced_and_its_credit_is_not_spent_again(upstream, run, tmp_path):
    with serve_upstream(tmp_path, upstream) as server:
        tenant = server.new_tenant(credit="1")
        first = tenant.chat(headers={"idempotency-key": "once"}).json()
        frozen = server.child("spawn_main")
        frozen.send_signal(signal.SIGSTOP)
        wait_for(lambda: not frozen.is_running(), 60)
        assert len(server.logged("a worker makes no progress, and is replaced")) == 1
        wait_for(lambda: answers(f"{server.url}/health/ready"), 60)
        assert tenant.chat(headers={"idempotency-key": "once"}).json()["id"] == first["id"]
        assert Decimal(tenant.balance()) == 1 - Decimal(first["saltgate"]["cost"])
        said(run(["reconcile", *server.store_options]))


@pytest.mark.parametrize(
    ("code", "has_started", "looks_to_stall"),
    [
        ("input()", True, 20),  # a loop that is blocked
        ("while True: pass", True, 600),
        ("input()", False, 599),  # loading from a slow disk
    ],
)
def test_only_a_worker_that_does_no_work_is_soon_given_up(
    tmp_path, monkeypatch, code, has_started, looks_to_stall
):
    monkeypatch.setattr(watchdog, "_LEAST_WORK_SECONDS", 0.001)
    command = [sys.executable, "-c", f"print(flush=True)\n{code}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        try:
            worker.stdout.readline()
            progress = watchdog.Progress(tmp_path, worker.pid)
            if has_started:
                progress.file.touch()
            wait_for(lambda: "True" in code or progress.process.status() == psutil.STATUS_SLEEPING)
            looks = 0
            while not progress.has_stalled():
                looks += 1
                if "True" in code and looks % 15 == 0:
                    before = progress.process.cpu_times()
                    wait_for(lambda before=before: progress.process.cpu_times() != before)
            assert looks == looks_to_stall
        finally:
            worker.kill()
