"""An installation is moved, backed up and restored, with the real commands and servers."""

import asyncio
from dataclasses import replace
from pathlib import Path

import asyncpg
import pytest

from saltgate.billing.core.clock import system_clock
from saltgate.billing.core.errors import StoreError
from saltgate.billing.core.store.installation import installation_id, restore_id
from saltgate.billing.metering.schemas import Posting
from saltgate.billing.metering.spool import Spool, spool_folder
from saltgate.billing.workers.catalog import Catalog
from saltgate.gateway.embedded import embedded_url
from saltgate.gateway.store import run_job, with_database
from tests.support.commands import said
from tests.support.databases import everything_in, with_books
from tests.support.server import MODEL, RATES, serve_upstream
from tests.support.things import new_invoice

SAMPLE = Path(__file__).with_name("sample.v1.backup")


def books_of(server, tenant):
    paths = (
        "/usage?group_by=tenant,class",
        "/invoices",
        "/tenants",
        "/requests",
        f"/tenants/{tenant.id}/ledger",
    )
    return [server.admin("GET", path).raise_for_status().json() for path in paths]


def number_of(server, invoice_id):
    return int(server.admin("GET", f"/invoices/{invoice_id}").json()["number"].rpartition("-")[2])


def test_an_embedded_installation_is_moved_backed_up_and_restored(
    run, tmp_path, upstream, postgres, redis_url
):
    moved, restored = postgres.new_database(), postgres.new_database()
    with serve_upstream(tmp_path, upstream) as server:
        tenant, admin_key = server.new_tenant(), server.admin_key
        prepaid = server.new_tenant(credit="1", rates=RATES | {"output": "200000"})  # enough for one request
        assert [number_of(server, new_invoice(server, tenant)) for _ in range(2)] == [1, 2]
        stored = tenant.post(
            "/responses", json={"model": MODEL, "input": "Hi", "max_output_tokens": 2}
        ).json()
        file = tenant.sdk.files.create(file=("in.jsonl", bytes(range(256))), purpose="batch")
        books = books_of(server, tenant)
        assert "a server is running" in said(run(f"move {moved}"), 1)
    checked = said(run("reconcile"))

    assert "Moved and checked" in said(run(f"move {moved}"))
    for command in ("serve --port 0", "tenants list", "backup stale.backup", f"move {restored}"):
        assert f"was moved to {moved}" in said(run(command), 1)
    assert said(run(f"reconcile --database-url {moved}")) == checked

    def serve(url):
        return serve_upstream(
            tmp_path, upstream, "--database-url", url, "--redis-url", redis_url, admin_key=admin_key
        )

    with serve(moved) as server:
        assert books_of(server, tenant) == books
        said(run(f"backup books.backup --database-url {moved}"))
        assert [replace(prepaid, server=server).complete().status_code for _ in range(2)] == [200, 402]

    said(run(f"restore books.backup --last-invoice 2 --database-url {restored}"))
    assert said(run(f"reconcile --database-url {restored}")) == checked
    with serve(restored) as server:
        assert books_of(server, tenant) == books
        # Redis still has the larger total that it was told after the backup.
        assert [replace(prepaid, server=server).complete().status_code for _ in range(2)] == [200, 402]
        tenant = replace(tenant, server=server)
        assert tenant.get(f"/responses/{stored['id']}").json()["output"] == stored["output"]
        assert tenant.sdk.files.content(file.id).content == bytes(range(256))
        assert number_of(server, new_invoice(server, tenant)) == 3
        assert server.logged("released the holds of dead workers") == []
    said(run(f"reconcile --database-url {restored}"))


@pytest.fixture
def embedded(run, tmp_path):
    """It has three records, and a fourth that waits in a dead worker's spool."""
    said(run(f"restore {SAMPLE}"))
    url = embedded_url(tmp_path / "data")

    async def unposted(books):
        return books.record(await books.caller(), await books.price(), output=10**6)

    spool = Spool(spool_folder(tmp_path / "data", run_job(url, installation_id, None)), "wrk_dead").create()
    spool.append([Posting(with_books(url, unposted, system_clock()))])
    spool.close(delete=False)
    return url


def test_a_move_takes_the_spool_along_and_shuts_the_old_file(run, embedded, postgres):
    assert "1 records wait" in said(run("backup books.backup"))
    said(run(f"move {(target := postgres.new_database())}", SALTGATE_DATABASE_URL=target))
    assert "Records: 4. Differences: 0." in said(run(f"reconcile --database-url {target}"))
    with pytest.raises(StoreError, match="was_moved"):  # as for a worker that had it open
        with_books(embedded, lambda books: books.caller())


def test_a_move_that_fails_leaves_the_old_database_in_use(run, embedded, postgres):
    said(run(f"tenants create Other --database-url {(taken := postgres.new_database())}"))
    before = everything_in(taken)
    assert "already has data" in said(run(f"move {taken}"), 1)
    assert everything_in(taken) == before
    assert "does not exist" in said(run(f"move {taken}_not"), 1)
    assert "must look like postgresql://" in said(run("move sqlite:///other.db"), 2)
    assert "there is no database at" in said(run(f"move {taken} --data-dir elsewhere"), 1)
    said(run("tenants create Still"))
    said(run(f"move {(target := postgres.new_database())}"))
    assert "Tenants: 3. Records: 4. Differences: 0." in said(run(f"reconcile --database-url {target}"))


def test_a_database_that_cannot_hold_all_text_is_not_filled(run, embedded, postgres):
    async def create(beside):
        connection = await asyncpg.connect(beside)
        name = f"{beside.rpartition('/')[2]}_latin"
        await connection.execute(f"CREATE DATABASE {name} ENCODING LATIN1 TEMPLATE template0")
        await connection.close()
        return f"{beside}_latin"

    target = asyncio.run(create(postgres.new_database()))
    for command in (
        f"move {target}",
        *(f"{one} --database-url {target}" for one in (f"restore {SAMPLE}", "migrate")),
    ):
        assert "has the encoding LATIN1" in said(run(command), 1)
    said(run("tenants create Still"))


def test_a_worker_from_before_a_restore_does_not_follow_the_restored_database(run, embedded, tmp_path):
    before = run_job(embedded, restore_id, None)
    with_database(embedded, lambda database: Catalog(database, None, before).refresh())
    said(run("backup books.backup"))
    said(run("restore books.backup --data-dir again"))
    with pytest.raises(StoreError, match="restart the server"):
        with_database(embedded_url(tmp_path / "again"), lambda one: Catalog(one, None, before).refresh())
