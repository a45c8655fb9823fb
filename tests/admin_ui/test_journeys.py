"""In Chromium, by keyboard, against two workers on PostgreSQL and Redis."""

import os
import subprocess
import sys
from decimal import Decimal
from functools import partial

import pypdfium2
import pytest
from playwright.sync_api import expect

from harness.programs import wait_for, write_certificate
from tests.support.books import rows_of
from tests.support.browser import PHONE
from tests.support.console import PASSWORD, invite
from tests.support.server import MODEL, Tenant, serve_tiny
from tests.support.things import new_invoice
from tests.support.upstream import like_vllm

NAME = "<img src=x onerror=alert(1)> & <b>Sons</b>"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tiny_model, postgres, redis_url):
    stores = "--database-url", postgres.new_database(), "--redis-url", redis_url, "--workers", 2
    with serve_tiny(tmp_path_factory.mktemp("console"), tiny_model, *stores) as server:
        yield server
        assert "Traceback" not in server.output


def say(tab, text):
    bills = tab.page.locator(".bill")
    count = bills.count()
    tab.type("Message", text)
    tab.page.keyboard.press("Enter")
    expect(bills).to_have_count(count + 1, timeout=30_000)
    return bills.last


def test_from_the_first_sign_in_to_a_downloaded_invoice(cluster, new_tab):
    tab = new_tab(cluster)
    page, api = tab.page, lambda path, **params: cluster.admin("GET", path, params=params).json()
    tab.join(cluster.secret(r"(http\S+/console/join/\w+)"), "Owner@Example.com")
    expect(page.locator(".checklist")).to_contain_text("0 of 5 done")
    assert (page.locator(".chart").count(), tab.faults()) == (0, [])

    tab.follow("Create a tenant")
    tab.type("Name", NAME)
    tab.type("Tax rate", "20")
    tab.follow("Create tenant", "New key")
    tab.type("Name", "production")
    tab.follow("Create key")
    assert tab.faults() == []
    tab.press("Copy to the clipboard")
    expect(page.get_by_text("Copied")).to_be_visible()
    secret, tenant_id = page.evaluate("navigator.clipboard.readText()"), api("/tenants")["data"][0]["id"]
    page.reload()
    [key] = api(f"/tenants/{tenant_id}/keys")["data"]
    tenant = Tenant(tenant_id, key["id"], secret, cluster)

    tab.follow("Pricing", "Set a price")
    tab.choose("Tenant", "<img")
    for label, rate in {
        "Input": "1000",
        "Output": "5000",
        "Cache read": "100",
        "Write for 1h": "2000",
    }.items():
        tab.type(label, rate)
    for ttl in ("5m", "30m", "12h"):
        tab.type(f"Write for {ttl}", " ")
    tab.type("Shortest prefix to lease", "16")
    tab.reach(page.get_by_label("Starts"))
    page.keyboard.type("0101")
    tab.press("Set price")  # half of a date must not be taken for none
    expect(page.locator("[name=effective_from]:invalid")).to_be_focused()
    page.get_by_label("Starts").evaluate("input => input.value = ''")
    tab.follow("Preview on last month")
    assert api("/prices", tenant_id=tenant.id)["data"] == []
    tab.follow("Set price", "Confirm")
    assert tab.rows("Tenants' own prices") == [[MODEL, "1000", "5000", "100", "2000"]]
    page.wait_for_timeout(1000)  # for the other worker

    tab.follow("Playground")
    tab.choose("Tenant", "<img")
    tab.follow("Apply")
    tab.type("System prompt", "You are the keeper of a lighthouse, and brief.")
    tab.choose("Cache breakpoint", "After the system")
    tab.type("Most tokens", "4")
    bills = [
        say(tab, text).locator("data").evaluate_all("all => all.map(one => one.value)")
        for text in (NAME, "Go on")
    ]
    expect(page.locator(".turn.user").first).to_have_text(NAME)
    assert tab.faults() == []
    tab.choose("Tenant", "demo")
    tab.type("Message", "For whom?")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("Choose Apply first")
    second, first = tenant.records()
    assert first["tokens"]["cache_write"]["1h"] <= second["tokens"]["cache_read"]
    for bill, record in zip(bills, (first, second), strict=True):
        uncached, read, writes, output = record["tokens"].values()
        counts = map(str, filter(None, (uncached, read, *writes.values(), output)))
        assert bill == [*counts, record["cost"], str(record["timings"]["first_token_ms"])]
        wait_for(lambda one=record: [line for line in cluster.logged("request") if line["id"] == one["id"]])

    tenant.chat().raise_for_status()
    tab.open(f"/requests/{first['id']}")
    *lines, total = tab.rows("Cost")
    assert all(int(count) * Decimal(rate) / 10**6 == Decimal(amount) for _, count, rate, amount in lines)
    assert sum(Decimal(line[3]) for line in lines) == Decimal(total[2]) == Decimal(first["cost"])

    tab.follow("Usage")
    tab.choose("Group by", "Key")
    tab.follow("Apply")
    assert "group_by=key" in page.url
    usage = api("/usage", group_by="key", bucket="month")
    assert (tab.figure("Cost"), tab.figure("Requests")) == (usage["totals"]["cost"], "3")
    assert (
        tab.stat("Cost").inner_text()
        == f"${Decimal(usage['totals']['cost']).quantize(Decimal('0.01'), 'ROUND_HALF_UP')}"
    )
    assert [row[0] for row in tab.rows("Usage")] == [f"{NAME}: Operator's playground", f"{NAME}: production"]
    assert {row[-1] for row in tab.rows("Usage")} == {row["cost"] for row in usage["data"]}
    page.locator(".plot .point path").last.hover(force=True)
    expect(page.locator(".hoverlayer")).to_contain_text(f"{NAME}: production")
    tab.press("Export")
    name, content = tab.download("CSV")
    assert (name, [row["request_id"] for row in rows_of(content, "csv")][:2]) == (
        "usage.csv",
        [first["id"], second["id"]],
    )

    page.wait_for_timeout(1500)  # until both workers have saved their timings
    tab.follow("Overview")
    assert (tab.figure("Revenue"), tab.rows("The largest")) == (
        usage["totals"]["cost"],
        [[NAME, usage["totals"]["cost"]]],
    )
    percentiles = page.locator(".pair data").evaluate_all("all => all.map(one => +one.value)")
    times = api("/activity")["totals"]
    assert percentiles == [*times["first_token_ms"].values(), *times["per_token_ms"].values()]
    assert percentiles[2] == pytest.approx(
        max(one["timings"]["first_token_ms"] for one in tenant.records()), rel=0.02
    )

    tab.follow("Invoices", "Draft an invoice")
    tab.choose("Tenant", "<img")
    tab.follow("Create draft", "Finalize", "Finalize", "Confirm")  # since it names no seller
    [invoice] = api("/invoices")["data"]
    assert (invoice["status"], tab.figure("Total")) == ("finalized", invoice["total"])
    name, content = tab.download("Download PDF")
    text = pypdfium2.PdfDocument(content)[0].get_textpage().get_text_range()
    assert (name, f"{Decimal(invoice['total']):.2f} USD" in text) == ("INV-000001.pdf", True)

    tab.follow("Sign out")
    tab.open("/invoices?status=finalized")
    tab.type("Email", "owner@example.com")
    tab.type("Password", PASSWORD)
    tab.follow("Sign in")
    assert page.url.endswith("/console/invoices?status=finalized")
    assert {event["actor"] for event in api("/audit", tenant_id=tenant.id)["data"]} == {
        "user:owner@example.com"
    }


def test_through_the_portal(cluster, new_tab):
    tenant, other = cluster.new_tenant(name="Portal Ltd", credit="100"), cluster.new_tenant(name="Rival")
    operator = new_tab(cluster)
    operator.join(invite(cluster)["link"])
    operator.open(f"/tenants/{tenant.id}/users")
    operator.follow("Invite")
    operator.type("Email", "lead@portal.example")
    operator.choose("Role", "Owner")
    operator.follow("Make a link")
    for one in (tenant, other):
        new_invoice(cluster, one)

    tab = new_tab(cluster)
    tab.join(operator.page.locator("#secret").inner_text())
    usage = tenant.get("/account/usage").json()["totals"]
    assert (tab.figure("Cost"), tab.figure("Requests"), tab.figure("Balance")) == (
        usage["cost"],
        "1",
        tenant.balance(),
    )
    assert "Rival" not in tab.page.content()
    tab.follow("Usage")
    assert tab.rows("Usage")[0][::6] == [MODEL, usage["cost"]]
    tab.follow("Cache")
    assert tab.figure("Net savings") == tenant.get("/account/cache/advice").json()["tenant"]["net_savings"]
    tab.follow("Prices")
    rates = tenant.get("/account/prices").json()["data"][0]["per_million"]
    assert tab.rows("In force") == [
        [MODEL, rates["input"], rates["output"], rates["cache_read"], *rates["cache_write"].values()]
    ]
    tab.follow("Balance")
    assert tab.figure("Balance") == tab.figure("Left to spend") == tenant.balance()
    [invoice] = tenant.get("/account/invoices").json()["data"]
    tab.follow("Invoices", invoice["number"])
    assert tab.download("Download PDF")[1].startswith(b"%PDF")
    tab.follow("API keys", "Revoke test", "Revoke key")
    wait_for(lambda: tenant.get("/models").status_code == 401)


def test_a_refused_turn_keeps_its_text_and_a_stopped_one_is_billed(server_with_stripe, upstream, new_tab):
    server = server_with_stripe[0]
    tenant, tab = server.new_tenant(billing="prepaid"), new_tab(server, viewport=PHONE)
    tab.join(invite(server, tenant_id=tenant.id)["link"])
    tab.press("Menu")
    tab.follow("Playground")
    tab.type("Message", "Hello")
    tab.page.keyboard.press("Enter")
    expect(tab.page.get_by_role("alert")).to_contain_text("only 0 of this tenant's credit is left")
    expect(tab.page.get_by_label("Message", exact=True)).to_have_value("Hello")
    assert "402" in tab.errors.pop()
    [refusal] = wait_for(lambda: tenant.get("/account/refusals").json()["data"])
    assert refusal["code"] == "insufficient_credit"

    tenant.credit("10")
    upstream.script = partial(like_vllm, pause=0.1)
    tab.page.keyboard.press("Enter")
    expect(tab.page.locator(".turn.assistant p")).not_to_be_empty()
    tab.press("Stop")
    expect(tab.page.locator(".bill")).to_contain_text("Cost")
    assert [record["status"] for record in tenant.records()] == ["cancelled"]


def test_the_snippets_run_as_they_are_copied(tmp_path, tiny_model, new_tab):
    with serve_tiny(tmp_path, tiny_model, tls=write_certificate(tmp_path)) as server:
        tenant, tab = server.new_tenant(), new_tab(server, ignore_https_errors=True)
        tab.join(invite(server, "read_only", tenant.id)["link"])
        assert [cookie["secure"] for cookie in tab.page.context.cookies()] == [True, True]
        tab.follow("Connect")
        trust = dict.fromkeys(("SSL_CERT_FILE", "AWS_CA_BUNDLE", "CURL_CA_BUNDLE"), server.certificate)
        env = os.environ | trust | {"SALTGATE_API_KEY": tenant.secret, "no_proxy": "*"}
        for title in ("OpenAI, Python", "Anthropic, Python", "Bedrock, Python", "curl"):
            tab.press(f"Copy {title}")
            expect(tab.page.get_by_role("button", name=f"Copied {title}")).to_be_visible()
            code = tab.page.evaluate("navigator.clipboard.readText()")
            subprocess.run(["sh" if title == "curl" else sys.executable, "-c", code], env=env, check=True)
        assert [record["status"] for record in tenant.records()] == ["completed"] * 4
