"""The stores fail, the server is overloaded, and the bill stays exact."""

import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from benchmarks.servers import answers
from harness import programs
from harness.programs import wait_for
from tests.support.server import SALTGATE, code_of, serve_upstream

ADMIN = {"env": {"SALTGATE_ADMIN_KEY": "given"}, "admin_key": "given"}


def reconcile(folder, *arguments):
    result = subprocess.run(
        [SALTGATE, "reconcile", "--data-dir", folder / "data", *arguments], capture_output=True, text=True
    )
    return result.returncode, result.stdout


@pytest.mark.usefixtures("postgres")
def test_without_the_database_known_keys_are_served_for_a_while_and_the_spool_outlives_the_server(
    tmp_path, upstream
):
    with programs.running_postgres() as postgres:
        database = ["--database-url", postgres.new_database()]
        with serve_upstream(tmp_path, upstream, *database, "--database-grace-seconds", 3, **ADMIN) as server:
            tenant = server.new_tenant()
            postgres.stop()
            served = []
            while (response := tenant.chat()).status_code == 200:
                served.append(response.json()["id"])
            assert (code_of(response), response.headers["retry-after"]) == (
                (503, "database_unavailable"),
                "2",
            )
            assert (server.is_ready(), server.admin("GET", "/tenants").status_code) == (False, 503)
            wait_for(lambda: server.metrics()["saltgate_spooled_records",] == len(served) > 0)
        postgres.start()
        status, report = reconcile(tmp_path, *database)
        assert (status, f"{len(served)} records wait" in report) == (1, True)
        with serve_upstream(tmp_path, upstream, *database, **ADMIN) as tenant.server:
            totals = tenant.get("/account/usage").json()["totals"]
            assert (totals["requests"], tenant.records()[0]["id"]) == (len(served), served[-1])
            assert reconcile(tmp_path, *database) == (
                0,
                f"Tenants: 2. Records: {len(served)}. Differences: 0.\n",
            )
        assert list((tmp_path / "data").rglob("*.spool")) == []


def test_a_database_that_takes_no_writes_is_spooled_for_until_the_disk_is_full(tmp_path, upstream):
    with serve_upstream(tmp_path, upstream) as server, ThreadPoolExecutor(1) as pool:
        tenant, worker = server.new_tenant(), server.child("spawn_main")
        with closing(sqlite3.connect(tmp_path / "data" / "saltgate.db")) as other_writer:
            other_writer.execute("BEGIN IMMEDIATE")
            spooled = tenant.chat().json()
            limits = worker.rlimit(psutil.RLIMIT_FSIZE)
            worker.rlimit(psutil.RLIMIT_FSIZE, (1, limits[1]))  # no file can grow, the log among them
            waiting = pool.submit(tenant.chat)
            wait_for(lambda: not server.is_ready())
            assert (code_of(tenant.chat()), waiting.done()) == ((503, "database_unavailable"), False)
            worker.rlimit(psutil.RLIMIT_FSIZE, limits)
            waited = waiting.result().json()
        wait_for(lambda: [record["id"] for record in tenant.records()] == [waited["id"], spooled["id"]])
        assert (tenant.chat().status_code, len(upstream.calls)) == (200, 3)


def test_overload_gets_a_quick_503_and_a_stop_is_not_ready_at_once(tmp_path, upstream):
    with serve_upstream(tmp_path, upstream, "--max-requests", 2) as server, ThreadPoolExecutor(2) as pool:
        tenant, release = server.new_tenant(), upstream.hold_replies()
        running = [pool.submit(tenant.chat) for _ in range(2)]
        wait_for(lambda: len(upstream.calls) == 2)
        refused = tenant.chat()
        assert (code_of(refused), refused.headers["retry-after"]) == ((503, "overloaded"), "2")
        assert server.is_ready()
        server.process.terminate()
        wait_for(lambda: not answers(f"{server.url}/health/ready"), seconds=5)
        release.set()
        assert [one.result().status_code for one in running] == [200, 200]
        assert server.process.wait(20) == 0
    assert reconcile(tmp_path) == (0, "Tenants: 2. Records: 2. Differences: 0.\n")


def test_a_worker_that_is_killed_again_and_again_always_comes_back_with_its_slots(tmp_path, upstream):
    with serve_upstream(tmp_path, upstream) as server:
        tenant, release = server.new_tenant(limits={"concurrent_requests": 1}), upstream.hold_replies()
        for _ in range(3):
            with tenant.stream(max_tokens=9) as response:
                assert response.status_code == 200
                (worker := server.child("spawn_main")).kill()
            wait_for(lambda worker=worker: not worker.is_running() and answers(f"{server.url}/health/ready"))
        release.set()
