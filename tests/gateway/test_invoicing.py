"""From a request to money, through a running server and the commands."""

import json
import sqlite3
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import httpx
import pytest

from harness.programs import wait_for
from saltgate.billing.metering.tables import usage_records
from tests.support.books import rows_of
from tests.support.commands import answer
from tests.support.server import bearer, code_of, serve_upstream
from tests.support.stripe_server import WEBHOOK_SECRET, signed

DEAR = {"input": "100000", "output": "500000", "cache_read": "0"}
PRICES = "model;input;output;cache_read\r\nimported;1,5;2;0,1\r\n"


def test_a_tenant_sees_its_invoice_once_it_is_finalized(server):
    tenant = server.new_tenant(rates=DEAR, tax_percent="10")
    cost = Decimal(tenant.complete().json()["saltgate"]["cost"])
    assert Decimal(tenant.get("/account/invoices/preview").json()["total"]) == cost * Decimal("1.1")
    draft = server.create("/invoices", tenant_id=tenant.id)
    assert tenant.get("/account/invoices").json()["data"] == []
    assert tenant.get(f"/account/invoices/{draft['id']}/pdf").status_code == 404
    invoice = server.admin("POST", f"/invoices/{draft['id']}/finalize").json()
    assert {one["kind"] for one in invoice.pop("warnings", [])} <= {"no_seller"}
    assert tenant.get("/account/invoices").json()["data"] == [invoice]
    pdf, html = (tenant.get(f"/account/invoices/{draft['id']}/{kind}") for kind in ("pdf", "html"))
    assert (pdf.headers["content-type"], pdf.content[:5]) == ("application/pdf", b"%PDF-")
    assert (html.headers["content-type"], invoice["number"] in html.text) == (
        "text/html; charset=utf-8",
        True,
    )
    assert pdf.content == server.admin("GET", f"/invoices/{draft['id']}/pdf").content
    for name in ("csv", "jsonl", "parquet", "focus"):
        own = tenant.get("/account/exports/usage", format=name)
        rows = rows_of(own.content, name)
        assert sum(Decimal(row.get("cost") or row["BilledCost"]) for row in rows) == cost
        assert (
            own.content == server.admin("GET", f"/exports/usage?format={name}&tenant_id={tenant.id}").content
        )


def test_what_cannot_be_is_refused_with_its_own_status(server, tenant):
    top_up = {"amount": "5", "success_url": "https://shop.invalid"}
    assert code_of(tenant.post("/account/top-ups", json=top_up)) == (409, "conflict")
    assert server.http.post("/webhooks/stripe").status_code == 404
    for query, status in (
        ("usage?format=xls", 400),
        ("usage?from=soon", 400),
        ("usage?tenant_id=ten_1", 404),
    ):
        assert server.admin("GET", f"/exports/{query}").status_code == status


def test_prices_are_imported_whole_or_not_at_all(server):
    refused = server.admin("POST", "/prices/import", content=PRICES + "other;x;2;3")
    assert code_of(refused) == (400, "invalid_value")
    assert [(one["row"], one["column"]) for one in refused.json()["errors"]] == [(3, "input")]
    for query, stored in (("?dry_run=true", []), ("", ["1.5"])):
        assert server.admin("POST", f"/prices/import{query}", content=PRICES).json()["applied"] == bool(
            stored
        )
        listed = server.admin("GET", "/prices?model=imported").json()["data"]
        assert [one["per_million"]["input"] for one in listed] == stored


def test_the_commands_go_from_a_plan_to_files(server_with_stripe, run):
    server, _, _ = server_with_stripe
    settings = answer(
        run(r"billing set --seller-name 'Inference AB' --seller-address 'Box 1\nLund' --note none")
    )
    assert settings["seller"]["address"] == "Box 1\nLund"
    answer(run("plans create Team --included-credit 1 --discount-percent 50 --concurrent-requests 3"))
    assert answer(run("plans update Team --tokens-per-minute 9000")) == answer(run("plans list"))[0]
    tenant = server.new_tenant(name="Łódź", rates=DEAR)
    answer(run("tenants update Łódź --plan Team --tax-percent 23 --tax-id PL526"))
    answer(run("tenants promote Łódź 0.5 --reference welcome --expires-at 2999-01-01"))
    tenant.complete().raise_for_status()
    assert answer(run("tenants promotions Łódź"))[0]["remaining"] == "0"

    preview, draft = answer(run("invoices preview Łódź")), answer(run("invoices draft Łódź"))
    assert (preview["total"], draft["lines"][-1]["description"]) == (draft["total"], "Tax 23%")
    assert "Warning: There is already a tenant called Łódź" in run("tenants create łódź").stderr
    answer(run("tenants update Łódź --purchase-order PO-1"))
    assert "purchase order has changed from none" in run(f"invoices finalize {draft['id']}").stderr
    assert answer(run(f"invoices refresh {draft['id']}"))["purchase_order"] == "PO-1"
    answer(run(f"invoices update {draft['id']} --purchase-order PO-2"))
    number = answer(run(f"invoices finalize {draft['id']} --revision 3"))["number"]
    note = answer(run(f"invoices credit {number} --reason Outage --amount 0.01"))
    assert answer(run("tenants write-off Łódź 0.02 --reference ticket-7"))["kind"] == "write_off"
    assert answer(run(f"invoices pay {number}"))["status"] == "paid"
    assert "has credit notes" in run(f"invoices void {number}").stderr
    assert Path(run(f"invoices save {number}").stdout.strip()).read_bytes().startswith(b"%PDF")
    assert "PO-2" in run(f"invoices save {number} --format html -o -").stdout
    assert "Outage" in run(f"invoices save {note['number']} --format html -o -").stdout
    filters = f"--tenant Łódź --month {draft['period_end'][:7]} --by period"
    run(f"export invoices {filters} -o lines.parquet")
    exported = sum(row["amount"] for row in rows_of(Path("lines.parquet").read_bytes(), "parquet"))
    assert exported == Decimal(draft["total"]) - Decimal("0.01")
    assert [Decimal(one["net"]["total"]) for one in answer(run(f"invoices totals {filters}"))] == [exported]
    assert [one["number"] for one in answer(run(f"invoices list {filters}"))] == [number]
    assert json.loads(run("export usage --tenant Łódź --format jsonl").stdout)["invoice_number"] == number
    by_status = (run(f"export usage --format jsonl --status {one}").stdout for one in ("completed", "failed"))
    assert [len(one.splitlines()) for one in by_status] == [1, 0]
    assert "or give --format" in run("export usage -o usage.xlsx").stderr
    assert "cannot write" in run("export usage -o nowhere/usage.csv").stderr
    Path("prices.csv").write_text(PRICES)
    assert answer(run("prices import prices.csv"))["applied"]
    assert (answer(run("invoices close")), run("reconcile").exit_code) == ([], 0)


def test_an_export_waits_for_its_reader_and_one_that_breaks_does_not_look_whole(tmp_path, upstream):
    with serve_upstream(tmp_path, upstream) as server:
        (tenant := server.new_tenant()).complete().raise_for_status()
        rest = ", ".join(column.name for column in usage_records.c if column.name != "id")
        with closing(sqlite3.connect(tmp_path / "data/saltgate.db")) as database, database:
            database.execute(
                "WITH RECURSIVE copies(n) AS (SELECT 100000 UNION ALL SELECT n + 1 FROM copies LIMIT 60000) "
                f"INSERT INTO usage_records (id, {rest}) SELECT id || n, {rest} FROM usage_records, copies"
            )
            database.execute("UPDATE usage_records SET tokens = '[]' WHERE id LIKE '%159999'")

        def start():
            return server.http.stream(
                "GET", "/v1/account/exports/usage?format=jsonl", headers=bearer(tenant.secret)
            )

        with start(), start():
            assert code_of(tenant.get("/account/exports/invoices")) == (429, "too_many_exports")
            assert (
                server.admin("GET", "/exports/invoices").status_code == tenant.complete().status_code == 200
            )
        wait_for(lambda: tenant.get("/account/exports/invoices").status_code == 200)
        with start() as response, pytest.raises(httpx.RemoteProtocolError):
            response.read()


def test_a_suspended_tenant_pays_through_stripe_and_another_tops_up(server_with_stripe):
    server, account, receiver = server_with_stripe

    def send_events(**options):
        requests = [signed(event, **options) for event in account.events]
        post = server.http.post
        return {
            post("/webhooks/stripe", content=body, headers={"stripe-signature": by}).status_code
            for body, by in requests
        }

    server.admin(
        "PATCH", "/billing", json={"days_to_pay": 0, "suspend_after_days_overdue": 0}
    ).raise_for_status()
    debtor, prepaid = server.new_tenant(rates=DEAR), server.new_tenant(billing="prepaid")
    debtor.complete().raise_for_status()
    server.admin("POST", f"/invoices/{server.create('/invoices', tenant_id=debtor.id)['id']}/finalize")
    wait_for(lambda: debtor.get("/models").status_code == 403)
    assert "until it pays" in debtor.complete().text
    wait_for(lambda: debtor.get("/account/invoices", status="overdue").json()["data"][0]["payment_url"])
    assert prepaid.complete().status_code == 402
    top_up = prepaid.post(
        "/account/top-ups", json={"amount": 12.5, "success_url": "https://shop.invalid"}
    ).json()

    account.pay(*account.all("invoice"))
    account.check_out(account.objects["checkout.session"][top_up["id"]])
    assert (send_events(secret="whsec_other"), send_events(), send_events()) == ({400}, {204}, {204})
    wait_for(lambda: (debtor.balance(), prepaid.balance()) == ("0", "12.5"))
    wait_for(lambda: debtor.complete().status_code == prepaid.complete().status_code == 200)
    wait_for(lambda: len(receiver.alerts) == 3)
    assert [one["type"] for one in receiver.alerts] == [
        "invoice.finalized",
        "invoice.overdue",
        "tenant.suspended",
    ]
    assert server.admin("GET", "/failing-deliveries").json()["data"] == []
    started = server.admin("GET", "/audit", params={"tenant_id": prepaid.id}).json()["data"][0]
    assert (started["action"], started["actor"]) == ("top_up.start", f"key:{prepaid.key_id}")


@pytest.mark.parametrize(
    ("flags", "env", "cause"),
    [
        ("--alert-url http://127.0.0.1:9", {}, "together"),
        ("--alert-url http://127.0.0.1:9", {"SALTGATE_ALERT_SECRET": "hunter2"}, "base64"),
        ("", {"SALTGATE_STRIPE_WEBHOOK_SECRET": WEBHOOK_SECRET}, "need SALTGATE_STRIPE_KEY"),
        ("--stripe-url http://127.0.0.1:9", {"SALTGATE_STRIPE_KEY": "pk_test_1"}, "secret or restricted"),
    ],
    ids=range(4),
)
def test_half_a_set_up_does_not_start(run, flags, env, cause):
    result = run(f"serve {flags}", **env)
    assert (result.exit_code, cause in result.stderr) == (2, True)
