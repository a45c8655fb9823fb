import asyncio
import json
import signal
import threading
import time
from datetime import timedelta
from decimal import Decimal

import msgspec
import openai
import pytest

from harness.programs import wait_for
from saltgate.billing.content.batches import files
from saltgate.billing.content.batches.schemas import BatchTotals
from saltgate.billing.content.batches.tables import batch_lines, batches, file_parts
from saltgate.billing.core.clock import system_clock
from saltgate.billing.core.store.database import Database
from saltgate.billing.metering.tables import receipts
from saltgate.gateway.backends.output import Output
from saltgate.gateway.inference.idempotency import _StoredReply
from saltgate.gateway.json_lines import LineReader
from tests.support.server import MODEL, Tenant, code_of, serve_upstream
from tests.support.upstream import Whole, like_vllm

ENDED = ("completed", "failed", "expired", "cancelled")


def line(name, url="/v1/completions", **body):
    fields = {"model": MODEL} | (body or {"prompt": f"Line {name}", "max_tokens": 3, "ignore_eos": True})
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": fields}, ensure_ascii=False)


def submit(tenant, content, endpoint="/v1/completions", **more):
    content = "\n".join(content).encode() if isinstance(content, list) else content
    file = tenant.sdk.files.create(file=("in.jsonl", content), purpose="batch")
    return tenant.sdk.batches.create(
        input_file_id=file.id, endpoint=endpoint, completion_window="24h", **more
    )


def ended(tenant, batch):
    wait_for(lambda: tenant.sdk.batches.retrieve(batch.id).status in ENDED, seconds=60)
    return tenant.sdk.batches.retrieve(batch.id)


def results(tenant, file_id):
    content = tenant.sdk.files.content(file_id).content
    assert len(content) == tenant.sdk.files.retrieve(file_id).bytes
    return {one["custom_id"]: one for one in map(json.loads, content.decode().splitlines())}


def test_a_batch_runs_at_half_price_outside_the_rate_limits_and_reports_errors_by_line(server):
    tenant = server.new_tenant(limits={"requests_per_minute": 1, "concurrent_requests": 1})
    bad = [line("model", model="none", prompt="x"), line("negative", prompt="x", max_tokens=-1)]
    bad += [line("stream", prompt="x", stream=True), line("tier", prompt="x", service_tier="priority")]
    batch = ended(
        tenant, submit(tenant, [*(line(f"{n:02}") for n in range(40)), *bad], metadata={"job": "a"})
    )
    assert (batch.status, batch.metadata) == ("completed", {"job": "a"})
    assert batch.request_counts.to_dict() == {"total": 44, "completed": 40, "failed": 4}
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    answers, errors = results(tenant, batch.output_file_id), results(tenant, batch.error_file_id)
    assert list(answers) == [f"{n:02}" for n in range(40)]
    told = {
        name: (one["response"]["status_code"], one["response"]["body"]["error"]["param"])
        for name, one in errors.items()
    }
    assert told == {
        "model": (404, "model"),
        "negative": (400, "max_tokens"),
        "stream": (400, "stream"),
        "tier": (400, "service_tier"),
    }
    records = tenant.records()
    assert {one["id"] for one in records} == {one["response"]["request_id"] for one in answers.values()}
    assert {(one["tier"], one["cost"]) for one in records} == {("batch", "0.000011")}
    assert (batch.usage.total_tokens, batch.saltgate["cost"], tenant.balance()) == (
        400,
        "0.00044",
        "-0.00044",
    )
    assert tenant.complete().status_code == 200
    with pytest.raises(openai.ConflictError, match="completed"):
        tenant.sdk.batches.cancel(batch.id)


@pytest.mark.parametrize(
    ("url", "body", "kind"),
    [
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "Hi " * 20}], "max_tokens": 2},
            "chat.completion",
        ),
        ("/v1/responses", {"input": "Hi " * 20, "max_output_tokens": 2}, "response"),
    ],
    ids=["chat", "responses"],
)
def test_chat_and_responses_run_in_batches_and_write_no_cache_unasked(server, url, body, kind):
    tenant = server.new_tenant(price={"implicit_ttl": "5m"})
    batch = ended(tenant, submit(tenant, [line("a", url, **body)], url))
    assert (
        results(tenant, batch.output_file_id)["a"]["response"]["body"]["object"],
        batch.error_file_id,
    ) == (kind, None)
    assert tenant.records()[0]["tokens"]["cache_write"] == {}


def test_a_faulty_file_fails_with_every_fault_and_its_line_and_costs_nothing(tenant):
    lines = [line("a"), "", "{", line("a"), line("b", "/v1/embeddings"), '{"custom_id": "c"}', "[]"]
    batch = ended(tenant, submit(tenant, lines))
    assert (batch.status, tenant.records()) == ("failed", [])
    assert [(one.line, one.code) for one in batch.errors.data] == [
        (3, "invalid_json_line"),
        (4, "duplicate_custom_id"),
        (5, "mismatched_endpoint"),
        (6, "missing_required_parameter"),
        (7, "invalid_json_line"),
    ]
    assert ended(tenant, submit(tenant, b"\n")).errors.data[0].code == "empty_file"
    [problem] = ended(tenant, submit(tenant, f"{line('a')}\n{line('é')}".encode("cp1252"))).errors.data
    assert (problem.line, "save the file as UTF-8" in problem.message) == (2, True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_lines_are_read_alike_however_they_are_saved_and_cut(encoding, line_end):
    content = line_end.join(['{"a": "é\u2028🧂"}', " ", '\ufeff{"b": 1}\t', "\x1a"]).encode(encoding)
    for cut in range(4, len(content)):
        reader = LineReader()
        lines = reader.read(content[:cut], is_last=False) + reader.read(content[cut:], is_last=True)
        assert lines == [(1, '{"a": "é\u2028🧂"}'), (3, '{"b": 1}')]


def test_files_are_listed_read_back_whole_and_deleted(tenant):
    content, sdk = bytes(range(256)) * 10_000, tenant.sdk
    expiry = {"anchor": "created_at", "seconds": 3600}
    first = sdk.files.create(file=("prix é.jsonl", content), purpose="batch", expires_after=expiry)
    second = sdk.files.create(file=("empty.jsonl", b""), purpose="batch")
    assert (first.filename, first.bytes, first.expires_at - first.created_at) == (
        "prix é.jsonl",
        len(content),
        3600,
    )
    assert [sdk.files.content(one.id).content for one in (first, second)] == [content, b""]
    assert [one.id for one in sdk.files.list(limit=1)] == [second.id, first.id]
    assert [one.id for one in sdk.files.list(order="asc", limit=1)] == [first.id, second.id]
    assert sdk.files.delete(first.id).deleted
    with pytest.raises(openai.NotFoundError):
        sdk.batches.create(input_file_id=first.id, endpoint="/v1/completions", completion_window="24h")
    with pytest.raises(openai.BadRequestError, match="purpose"):
        sdk.files.create(file=("a.jsonl", b"x"), purpose="fine-tune")
    assert code_of(tenant.post("/files", json={})) == (400, "invalid_value")


def test_a_batch_stops_at_the_end_of_the_credit(server):
    tenant = server.new_tenant(credit="0.000055")
    batch = ended(tenant, submit(tenant, [line(f"{n:02}") for n in range(12)]))
    assert (batch.request_counts.completed, tenant.balance()) == (5, "0")
    assert {one["response"]["status_code"] for one in results(tenant, batch.error_file_id).values()} == {402}


def test_a_batch_stops_at_the_end_of_a_budget_on_its_model(server):
    tenant = server.new_tenant(limits={"models": {MODEL: {"monthly_budget": "0.000055"}}})
    batch = ended(tenant, submit(tenant, [line(f"{n:02}") for n in range(12)]))
    assert (batch.request_counts.completed, batch.request_counts.failed) == (5, 7)


@pytest.fixture
def gate(upstream):
    """Lines whose prompt ends in 9 wait for it, in the middle of their replies."""
    opened = threading.Event()

    def script(call):
        for event in like_vllm(call):
            yield event
            if call.body["prompt"].endswith("9"):
                opened.wait(60)

    upstream.script = script
    yield opened
    opened.set()


def begun(server):
    tenant = server.new_tenant()
    batch = submit(tenant, [line(f"{n:02}") for n in range(50)])
    wait_for(lambda: tenant.sdk.batches.retrieve(batch.id).request_counts.completed == 45, seconds=60)
    return tenant, batch


def test_cancelling_keeps_and_bills_the_lines_that_ended_and_no_others(tmp_path, upstream, gate):
    with serve_upstream(tmp_path, upstream) as server:
        tenant, batch = begun(server)
        queued = submit(tenant, [line("later")])
        assert [tenant.sdk.batches.cancel(one.id).status for one in (queued, batch)] == ["cancelling"] * 2
        batch = ended(tenant, batch)
        assert (batch.status, ended(tenant, queued).status) == ("cancelled", "cancelled")
        assert len(results(tenant, batch.output_file_id)) == 45
        assert [one["error"]["code"] for one in results(tenant, batch.error_file_id).values()] == [
            "batch_cancelled"
        ] * 5
        assert Decimal(tenant.balance()) == -45 * Decimal("0.000011")
        assert [one.id for one in tenant.sdk.batches.list(limit=1)] == [queued.id, batch.id]

        upstream.reset()  # it is busy for a while, and the line waits that out
        upstream.script = lambda call: like_vllm(call) if len(upstream.calls) > 4 else Whole(429, {})
        assert ended(tenant, submit(tenant, [line("patient")])).request_counts.completed == 1

        upstream.reset()
        upstream.script = lambda call: Whole(500, {})
        assert (
            ended(tenant, submit(tenant, [line("poison")])).request_counts.failed,
            len(upstream.calls),
        ) == (1, 3)

        upstream.script, poor = (
            lambda call: like_vllm(call, pause=0.5 * ("messages" in call.body)),
            server.new_tenant(credit="0.001"),
        )
        with poor.stream(
            "/chat/completions", messages=[{"role": "user", "content": "Hi"}]
        ) as live:  # it holds nearly all the credit, and then leaves
            assert live.status_code == 200
            waiting = submit(poor, [line("held")])
            time.sleep(1.5)
            assert poor.sdk.batches.retrieve(waiting.id).status not in ENDED
        assert ended(poor, waiting).request_counts.completed == 1


async def rewind(url, *statements):
    database = Database(url, system_clock)
    async with database.write() as tx:
        for statement in statements:
            await tx.connection.execute(statement)
    await database.close()


@pytest.mark.parametrize("ending", ["SIGTERM", "SIGKILL", "expiry"])
async def test_each_line_is_billed_once_across_a_restart(tmp_path, upstream, gate, postgres, run, ending):
    url = postgres.new_database() if ending == "SIGKILL" else f"sqlite:///{tmp_path}/saltgate.db"
    options = "--database-url", url
    with serve_upstream(tmp_path, upstream, *options) as server:
        tenant, batch = begun(server)
        if ending != "SIGTERM":
            for process in (server.process, server.child("spawn_main")):
                process.send_signal(signal.SIGKILL)
    # As if nine lines were billed, and the worker died before it could keep their results.
    lost = [
        batch_lines.update()
        .where(batch_lines.c.number == n + 1)
        .values(failed=None, content=json.dumps(json.loads(line(f"{n:02}"))["body"]).encode())
        for n in range(9)
    ]
    reply = msgspec.msgpack.encode(_StoredReply([Output(0, [], finish_reason="length")]))
    lost.append(receipts.update().values(reply=reply))  # which are dropped only as the results are kept
    due = {"taken_until": system_clock()} | ({"expires_at": system_clock()} if ending == "expiry" else {})
    await rewind(url, *lost, batches.update().values(totals=BatchTotals(50, 36), **due))
    gate.set()
    with serve_upstream(tmp_path, upstream, *options, admin_key=server.admin_key) as server:
        tenant = Tenant(tenant.id, tenant.key_id, tenant.secret, server)
        batch, done = ended(tenant, batch), 45 if ending == "expiry" else 50
        assert (batch.status, batch.request_counts.completed) == (
            "expired" if ending == "expiry" else "completed",
            done,
        )
        billed = [one["id"] for one in tenant.records() if one["cost"] != "0"]
        assert sorted(billed) == sorted(
            one["response"]["request_id"] for one in results(tenant, batch.output_file_id).values()
        )
        assert Decimal(tenant.balance()) == -done * Decimal("0.000011")
        assert "Traceback" not in server.output
    assert (await asyncio.to_thread(run, ["reconcile", *options])).exit_code == 0
    later = Database(url, lambda: system_clock() + timedelta(days=31))
    async with later.write() as tx:
        while await files.delete_some_files(tx):
            pass
        assert [
            (await tx.connection.execute(table.select())).all() for table in (batch_lines, file_parts)
        ] == [[], []]
    await later.close()
