"""The run of `benchmarks.faults` in short, and that its checks can fail."""

import io
import time
from pathlib import Path

import psycopg
import pytest

from benchmarks.faults.checks import problems_in, verdict
from benchmarks.faults.installation import running_installation
from benchmarks.faults.run import Plan, Run
from benchmarks.faults.seen import Seen, Tenant
from benchmarks.faults.traffic import Load

pytestmark = pytest.mark.usefixtures("postgres", "redis_url")


def run_without_problems(site, *kinds):
    load = Load(clients=18, engine_share=0.25, pause_seconds=0.4, top_up_seconds=0.5)
    (run := Run(site, Plan(300, len(kinds), load, only=kinds))).drive()
    assert (verdict(site, run.seen)[0], run.is_complete) == ([], True)
    return run.seen


def test_the_fault_run_in_short_on_a_cluster(tiny_model):
    with running_installation(tiny_model, "cluster") as site:
        run_without_problems(
            site,
            "move_slots",
            "kill_a_primary_whose_replica_lags",
            "crash_postgres_and_kill_a_worker",
            "stop_postgres_and_empty_redis",
            "kill_both_workers_and_empty_redis",
        )


def test_the_fault_run_in_short_under_sentinel_and_that_wrong_books_would_fail_it(tiny_model):
    with running_installation(tiny_model, "sentinel") as site:
        seen = run_without_problems(
            site, "fail_over_to_a_replica_that_lags", "restart_redis_from_an_old_snapshot", "kill_the_engine"
        )
        replies = Path(seen.replies.name)
        finished = [line for line in replies.read_text().splitlines() if ",finished," in line]
        lost, dearer, doubled, repeated, failed = (line.partition(",")[0] for line in finished[:5])
        with replies.open("a") as file:
            print(finished[3], finished[4].replace("finished", "failed"), sep="\n", file=file)
        with psycopg.connect(site.database_url) as database:
            database.execute("DELETE FROM usage_records WHERE id = %s", [lost])
            database.execute("UPDATE usage_records SET cost = cost + 1 WHERE id = %s", [dearer])
            copy_row(database, "usage_records", doubled, "id = id || '0'")
            entry = database.execute(
                "SELECT min(id) FROM ledger_entries WHERE kind = 'usage' AND tenant_id = %s",
                [site.prepaid[0].id],
            ).fetchone()[0]
            copy_row(database, "ledger_entries", entry, "id = id || '0', reference = 'again', amount = 1")
        seen.writes["a tenant", 7] = 2
        problems = "\n".join(problems_in(site, seen))
    for expected in (
        f"{lost} finished and was told",
        f"{dearer} finished and was told",
        "has 1 records that no client knows",
        f"{repeated} finished as 2 requests",
        f"{failed} got an error, but cost",
        f"{site.prepaid[0].id} spent more than its credit",
        "a tenant paid 2 times to write",
    ):
        assert expected in problems


def copy_row(database, table, row_id, changes):
    database.execute(f"CREATE TEMPORARY TABLE copied AS SELECT * FROM {table} WHERE id = '{row_id}'")
    database.execute(
        f"UPDATE copied SET {changes}; INSERT INTO {table} SELECT * FROM copied; DROP TABLE copied"
    )


def test_an_error_is_a_problem_unless_a_fault_struck_its_shard_during_the_request():
    seen = Seen(io.StringIO(), shards=2)
    struck, spared = Tenant("struck", "", 0), Tenant("spared", "", 1, own_refusal="402")
    seen.shards[0].expose()
    seen.note_error(struck, "503", began := time.monotonic())
    seen.note_error(spared, "402", began)
    for shard in seen.shards:
        shard.spare()
    seen.note_error(struck, "503", began)
    assert seen.problems == []
    seen.note_error(spared, "503", began)
    seen.note_error(struck, "503", time.monotonic() + 1)
    assert [problem.split()[0] for problem in seen.problems] == ["spared", "struck"]
