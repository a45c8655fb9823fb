"""A meter is added in one place, and a real server prices, invoices, exports and charts it."""

import html
import json
import os
import re
import subprocess
from decimal import Decimal
from types import SimpleNamespace

import pytest

from saltgate.billing.accounts.repository import get_key, get_tenant
from saltgate.billing.accounts.schemas import Caller
from saltgate.billing.core.clock import system_clock
from saltgate.billing.prices.meters import METERS, Meter
from saltgate.billing.prices.repository import get_price
from tests.support.books import rows_of
from tests.support.console import new_user
from tests.support.databases import with_books
from tests.support.server import MODEL, RATES, SALTGATE, serve_upstream
from tests.support.upstream import running_upstream

NAME, METER = "rerank", Meter("reranking", unit="searches", per=1000)


@pytest.fixture(scope="module")
def shop(new_database_url, tmp_path_factory):
    """At 2.5 a thousand, a tenant has used 3,000 searches, 400 in flex and 100 in the reserved tier."""
    folder, url = tmp_path_factory.mktemp("meter"), new_database_url()
    # Python runs this file at the start of each process, so it stands in for a line in meters.py.
    (folder / "sitecustomize.py").write_text(
        f"from saltgate.billing.prices.meters import METERS, Meter\nMETERS[{NAME!r}] = {METER!r}\n"
    )
    env = {"PYTHONPATH": str(folder)}
    with (
        pytest.MonkeyPatch.context() as patch,
        running_upstream() as upstream,
        serve_upstream(folder, upstream, "--database-url", url, env=env) as server,
    ):
        patch.setitem(METERS, NAME, METER)
        tenant = server.new_tenant(rates=None)
        body = {"model": MODEL, "tenant_id": tenant.id, "per_million": RATES, "unit_rates": {NAME: "2.5"}}
        price = server.create("/prices", **body)

        async def use(books):
            caller = Caller(await books.do(get_tenant, tenant.id), await books.do(get_key, tenant.key_id))
            stored = await books.do(get_price, price["id"])
            await books.post(
                books.record(caller, stored, uncached=10**6, units={NAME: 3000}),
                books.record(caller, stored, tier="flex", units={NAME: 400}),
                books.record(caller, stored, tier="reserved", units={NAME: 100}),
                books.record(caller, stored, uncached=10**6),
            )

        def command(*arguments):
            line = [SALTGATE, *arguments, *server.store_options]
            return subprocess.check_output(line, env=os.environ | env, cwd=folder, text=True)

        with_books(url, use, system_clock())
        draft = server.create("/invoices", tenant_id=tenant.id)
        invoice = server.admin("POST", f"/invoices/{draft['id']}/finalize").json()
        yield SimpleNamespace(server=server, tenant=tenant, price=price, invoice=invoice, command=command)
        assert "Traceback" not in server.output


def test_it_is_priced_recorded_and_reported(shop):
    assert shop.price["unit_rates"] == {NAME: "2.5"}
    assert [(one.get("units", "left out"), one["cost"]) for one in shop.tenant.records()] == [
        ("left out", "1"),
        ({NAME: 100}, "0.25"),  # a reservation's fee pays only for tokens
        ({NAME: 400}, "0.5"),
        ({NAME: 3000}, "8.5"),
    ]
    report = shop.tenant.get("/account/usage", group_by="class", bucket="month").json()
    assert (report["totals"]["units"], report["totals"]["cost"]) == ({NAME: 3500}, "10.25")
    assert {row["class"]: row["cost"] for row in report["data"]} == {"uncached": "2", NAME: "8.25"}
    costs = shop.tenant.get(
        "/organization/costs", start_time=int(system_clock().timestamp()) - 86400, group_by="line_item"
    )
    results = [one for bucket in costs.json()["data"] for one in bucket["results"]]
    assert (3000, "searches") in [(one["quantity"], one["quantity_unit"]) for one in results]


def test_it_is_invoiced_and_the_books_reconcile(shop):
    assert [(one["description"], one["quantity"], one["amount"]) for one in shop.invoice["lines"]] == [
        (f"{MODEL}, input", 2_000_000, "2"),
        (f"{MODEL}, reranking", 3000, "7.5"),
        (f"{MODEL}, reranking, flex", 400, "0.5"),
        (f"{MODEL}, reranking, reserved", 100, "0.25"),
    ]
    document = shop.tenant.get(f"/account/invoices/{shop.invoice['id']}/html").text
    for words in ("3,000 searches", "2.50 a thousand", "2,000,000 tokens", "1.00 a million"):
        assert words in document
    assert shop.tenant.get(f"/account/invoices/{shop.invoice['id']}/pdf").content.startswith(b"%PDF")
    assert shop.command("reconcile").endswith("Records: 4. Differences: 0.\n")


def exported(shop, dataset, file_format, *columns):
    rows = rows_of(shop.tenant.get(f"/account/exports/{dataset}", format=file_format).content, file_format)
    return [tuple(row[name] for name in columns) for row in rows]


def numbers(rows):
    return [tuple(None if cell in ("", None) else float(Decimal(cell)) for cell in row) for row in rows]


@pytest.mark.parametrize("file_format", ["csv", "jsonl", "parquet"])
def test_it_has_a_column_in_the_exports(shop, file_format):
    usage = exported(shop, "usage", file_format, "rerank_searches", "cost")
    assert numbers(usage) == [(3000, 8.5), (400, 0.5), (100, 0.25), (0, 1)]
    lines = exported(
        shop, "invoices", file_format, "tokens", "rerank_searches", "price_per_million", "amount"
    )
    assert numbers(lines)[:3] == [(2_000_000, None, 1, 2), (None, 3000, 2500, 7.5), (None, 400, 1250, 0.5)]


@pytest.mark.parametrize("dataset", ["usage", "invoices"])
def test_it_has_its_own_unit_in_focus(shop, dataset):
    columns = (
        "ConsumedQuantity",
        "ConsumedUnit",
        "PricingQuantity",
        "PricingUnit",
        "ListUnitPrice",
        "ListCost",
    )
    assert ("3000.0", "Searches", "3.0", "1000 Searches", "2.5", "7.5") in exported(
        shop, dataset, "focus", *columns
    )


def drawn(page):
    """The sum of each series of the page's chart."""
    chart = json.loads(html.unescape(re.search(r"data-chart='(.*?)'", page.html)[1]))
    return [sum(filter(None, series)) for series in chart["y"]]


def test_the_console_charts_and_shows_it(shop):
    user = new_user(shop.server, tenant_id=shop.tenant.id)
    by_cost = user.get("/usage", group_by="class")
    assert (drawn(by_cost), "Reranking" in by_cost.text) == ([8.25, 2], True)
    for group_by in ("class", "model"):
        by_quantity = user.get("/usage", group_by=group_by, measure=NAME)
        assert (drawn(by_quantity), "3500" in by_quantity.figures) == ([3500], True)
    assert drawn(user.get("/usage", group_by="class", measure="tokens")) == [2_000_000]
    request = user.get(f"/requests/{shop.tenant.records()[-1]['id']}")
    assert "Reranking 3,000 searches \N{MULTIPLICATION SIGN} $2.50 a thousand $7.50" in request.text
    assert "reranking $2.50 a thousand" in user.get("/prices").text
    invoice = user.get(f"/invoices/{shop.invoice['id']}")
    assert [words in invoice.text for words in ("Quantity", "3,000 searches", "2.50 a thousand")] == [
        True
    ] * 3
    assert [user.get(path).status for path in ("/", f"/tenants/{shop.tenant.id}/cache")] == [200, 200]


def test_each_way_to_set_a_price_takes_its_rate(shop):
    def latest():
        return shop.server.admin("GET", "/prices").json()["data"][0].get("unit_rates")

    new_user(shop.server).do("/prices/new", unit_rates__rerank="3", save="")
    assert latest() == {NAME: "3"}
    shop.command(*f"prices create {MODEL} --input 1 --output 1 --cache-read 1 --rerank 4".split())
    assert latest() == {NAME: "4"}
    for cell, rates in (("5", {NAME: "5"}), ("", None)):
        table = f"model,input,output,cache_read,rerank\n{MODEL},1,1,1,{cell}\n"
        assert shop.server.admin("POST", "/prices/import", content=table).json()["applied"]
        assert latest() == rates
    for meter in ("images", "output"):
        body = {"model": MODEL, "per_million": RATES, "unit_rates": {meter: "1"}}
        error = shop.server.admin("POST", "/prices", json=body).json()["error"]
        assert (error["param"], f"Its meters are: {NAME}." in error["message"]) == ("unit_rates", True)
