"""Debian's PgBouncer in transaction mode, with no special setting on either side."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import programs
from saltgate import migrations
from saltgate.billing.metering.partitions.catalog import list_partitions
from saltgate.gateway.store import run_job, with_database
from tests.support.commands import said
from tests.support.databases import execute
from tests.support.server import serve_upstream

LEFT_IN_A_SESSION = (
    "SELECT (SELECT count(*) FROM pg_prepared_statements), "
    "current_setting('idle_in_transaction_session_timeout')"
)


@pytest.fixture(scope="module")
def new_pooled_url(postgres, missing):
    if not programs.pgbouncer_program():
        missing("PgBouncer", "apt-get install pgbouncer, or brew install pgbouncer")
    with programs.running_pgbouncer(postgres) as port:
        yield lambda: postgres.new_database().replace(f":{postgres.port}/", f":{port}/")


def test_of_those_who_migrate_together_one_does_and_no_lock_is_left(new_pooled_url):
    url = new_pooled_url()
    with ThreadPoolExecutor() as pool:
        found = list(pool.map(lambda _: with_database(url, migrations.upgrade), range(3)))
    assert found.count(None) == 1
    assert execute(url, "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'") == [(0,)]


def test_two_workers_serve_and_every_command_works(new_pooled_url, redis_url, upstream, run, tmp_path):
    url, copy = new_pooled_url(), new_pooled_url()
    stores = "--database-url", url, "--redis-url", redis_url
    with serve_upstream(tmp_path, upstream, *stores, "--workers", 2) as server:
        tenant = server.new_tenant(credit="1")
        programs.wait_for(
            lambda: all(tenant.chat(headers={"connection": "close"}).is_success for _ in range(8))
        )
        before = len(tenant.records())
        with ThreadPoolExecutor(8) as pool:
            replies = pool.map(
                lambda n: tenant.chat(headers={"idempotency-key": f"k{n}"} if n % 2 else {}), range(60)
            )
        assert {reply.status_code for reply in replies} == {200}
        assert len(tenant.records()) == before + 60
        programs.wait_for(lambda: len(run_job(url, list_partitions)) >= 5)  # the first, and four days
        assert {row for _ in range(8) for row in execute(url, LEFT_IN_A_SESSION)} == {(0, "0")}
        said(run(["doctor", "--port", "0", "--upstream", f"test/tiny={upstream.url}", *stores]))
        said(run(f"backup saltgate.backup --database-url {url}"))
        assert " failed" not in server.output
    said(run(f"restore saltgate.backup --database-url {copy}"))
    for one in (url, copy):
        said(run(f"reconcile --database-url {one}"))
