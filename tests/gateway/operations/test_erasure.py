import json
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from click.testing import CliRunner

from harness.programs import wait_for
from saltgate.billing.content.batches import files
from saltgate.billing.core.errors import ConflictError
from saltgate.billing.metering.schemas import Posting, Receipt
from saltgate.billing.metering.service import commit_usage
from saltgate.billing.operations import erasure as service
from saltgate.billing.operations.erasure import erase_tenant
from saltgate.gateway.cli import saltgate
from saltgate.gateway.store import migrate
from tests.support.commands import said
from tests.support.databases import everything_in, execute, with_books
from tests.support.server import MODEL, code_of, serve_upstream

CONTENT = ("stored_responses", "files", "batches", "receipts", "leases", "cache_uses")
BOOKS = ("usage_records", "usage_rollups", "ledger_entries", "api_keys", "prices")


def submit(tenant, lines):
    body = {"model": MODEL, "prompt": "Hi", "max_tokens": 2}
    content = "\n".join(json.dumps({"custom_id": number, "body": body}) for number in range(lines))
    file = tenant.sdk.files.create(file=("in.jsonl", content.encode()), purpose="batch")
    return tenant.sdk.batches.create(
        input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
    )


def respond(tenant):
    return tenant.post("/responses", json={"model": MODEL, "input": "Hi", "max_output_tokens": 2}).json()


def chat(tenant):
    system = {"role": "system", "content": "A secret. " * 8, "cache_control": {"type": "ephemeral"}}
    reply = tenant.chat({"idempotency-key": "one"}, messages=[system, {"role": "user", "content": "Hi"}])
    return reply.raise_for_status().json()


def store_everything(tenant):
    batch = submit(tenant, 2)
    wait_for(lambda: tenant.sdk.batches.retrieve(batch.id).status == "completed")
    return [batch.id, batch.input_file_id, respond(tenant)["id"], chat(tenant)["id"]]


def rows_naming(url, tables, *ids):
    rows = everything_in(url)
    return {name: [row for row in rows[name] if any(one in row for one in ids)] for name in tables}


def test_erasing_deletes_one_tenants_content_and_cache_and_keeps_its_books(server):
    url, tables = server.store_options[-1], (*CONTENT, "file_parts", "batch_lines")
    erased, other = server.new_tenant(), server.new_tenant()
    own, others = [erased.id, *store_everything(erased)], [other.id, *store_everything(other)]
    wait_for(lambda: server.block_files(erased) and server.block_files(other))
    assert all(rows_naming(url, tables, *own).values())
    books, theirs = rows_naming(url, BOOKS, *own), rows_naming(url, (*tables, *BOOKS, "tenants"), *others)

    done = server.admin("POST", f"/tenants/{erased.id}/erase").json()
    counts = [done[name] for name in ("responses", "files", "batches", "receipts")]
    assert counts == [1, 2, 1, 3]
    assert not any(rows_naming(url, tables, *own).values())
    wait_for(lambda: not server.block_files(erased))
    assert server.block_files(other)
    assert rows_naming(url, BOOKS, *own) == books
    assert rows_naming(url, (*tables, *BOOKS, "tenants"), *others) == theirs
    event = server.admin("GET", "/audit", params={"tenant_id": erased.id}).json()["data"][0]
    assert (event["action"], event["actor"]) == ("tenant.erase", "admin-key@127.0.0.1")

    # It can go on, from nothing.
    assert chat(erased)["saltgate"]["cache"]["reused_tokens"] == 0
    assert erased.get(f"/responses/{respond(erased)['id']}").status_code == 200
    assert all(rows_naming(url, ("receipts", "leases"), erased.id).values())
    assert code_of(server.admin("POST", "/tenants/nobody/erase")) == (404, "not_found")


def test_what_was_running_is_billed_and_stores_nothing(run, tmp_path, upstream, new_database_url):
    url = new_database_url()
    with serve_upstream(tmp_path, upstream, "--database-url", url) as server, ThreadPoolExecutor() as pool:
        tenant, release = server.new_tenant(), upstream.hold_replies()
        replies = [pool.submit(respond, tenant), pool.submit(tenant.chat, {"idempotency-key": "one"})]
        wait_for(lambda: len(upstream.calls) == 2)
        batch = submit(tenant, 100)
        wait_for(lambda: len(upstream.calls) > 2)
        command = f"tenants erase Acme --database-url {url}"
        assert "Erase all that Acme" in said(CliRunner().invoke(saltgate, command, input="n\n"), 1)
        assert tenant.get(f"/batches/{batch.id}").status_code == 200
        assert '"batches": 1' in said(CliRunner().invoke(saltgate, command, input="y\n"))
        release.set()
        billed = {replies[0].result()["status"], replies[1].result().status_code}
        assert billed == {"incomplete", 200}
        wait_for(lambda: server.metrics()["saltgate_running_requests",] == 0)
        assert [one["status"] for one in tenant.records() if one["tier"] != "batch"] == ["completed"] * 2
    assert "Traceback" not in server.output
    rows = everything_in(url)
    assert [name for name in (*CONTENT, "file_parts", "batch_lines") if rows[name]] == []
    said(run(f"reconcile --database-url {url}"))


def test_much_content_an_upload_and_a_late_line_of_a_batch(new_database_url, monkeypatch):
    monkeypatch.setattr(service, "ROWS_AT_ONCE", 2)
    migrate(url := new_database_url())

    async def work(books):
        erased, other, price = await books.caller(), await books.caller(), await books.price()

        async def post(caller, key, tier="default"):
            record = books.record(caller, price, tier=tier, output=1)
            receipt = Receipt(caller.tenant.id, key, b"", record.id, b"reply", books.now + timedelta(days=1))
            await commit_usage(books.database, [Posting(record, receipt)])

        async def parts():
            yield b"one"
            assert (await erase_tenant(books.database, erased.tenant.id, "test")).receipts == 5
            yield b"two"

        for number in range(5):
            await post(erased, bytes([number]))
            await post(other, bytes([number]))
        with pytest.raises(ConflictError, match="erased during this upload"):
            await files.store_upload(books.database, erased.tenant.id, "in", parts(), timedelta(days=1))
        books.advance(seconds=1)
        await post(erased, b"late", "batch")
        await books.assert_reconciled()
        return other.tenant.id

    other_id = with_books(url, work)
    assert execute(url, "SELECT tenant_id FROM receipts") == [(other_id,)] * 5
    assert execute(url, "SELECT file_id FROM file_parts UNION SELECT id FROM files") == []
