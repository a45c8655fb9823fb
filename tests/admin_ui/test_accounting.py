"""Accounting's pages, API, commands and exports give the same figures."""

import pytest

from tests.support.books import rows_of
from tests.support.browser import PHONE
from tests.support.console import new_user
from tests.support.hledger import Hledger

DEAR = {"input": "0", "cache_read": "0", "output": "1000000"}


@pytest.fixture
def debtor(server):
    """It owes 10 of an invoice of 50, and has used another 2. Its name puts it first in a list."""
    tenant = server.new_tenant(name="Abacus", tax_percent="25", rates=DEAR)
    tenant.complete(max_tokens=40, ignore_eos=True)
    invoice_id = server.create("/invoices", tenant_id=tenant.id)["id"]
    tenant.invoice = server.admin("POST", f"/invoices/{invoice_id}/finalize").json()
    server.admin("POST", f"/invoices/{invoice_id}/pay", json={"amount": "30"}).raise_for_status()
    server.create(f"/invoices/{invoice_id}/credit-notes", reason="Outage", amount="10")
    tenant.complete(max_tokens=2, ignore_eos=True)
    return tenant


@pytest.mark.parametrize("new_database_url", ["sqlite"], indirect=True, scope="session")
def test_an_accountant_follows_each_figure_to_its_rows_and_exports_them(server, debtor, new_tab, missing):
    def follow(table, label):
        with tab.page.expect_navigation():
            rows = tab.page.get_by_role("region", name=f"Table: {table}").get_by_role("row", name=label)
            rows.get_by_role("link").last.click()

    def download(menu, label):
        tab.press(menu)
        with tab.page.expect_download() as started:
            tab.page.locator("details[open]").get_by_role("link", name=label).click()
        tab.press(menu)
        return started.value.path().read_bytes()

    tab = new_tab(server)
    cookies = new_user(server, "read_only").http.cookies.items()
    tab.page.context.add_cookies(
        [{"name": name, "value": value, "url": server.url} for name, value in cookies]
    )
    tab.open("/payments")
    assert debtor.invoice["number"].encode() in download("Export", "CSV")
    tab.follow("Accounting")
    assert ["Abacus", "0", "50", "30", "10", "0", "10", "0"] in tab.rows("By tenant")
    assert tab.faults() == []
    tab.open(summary := f"/accounting?tenant_id={debtor.id}")
    assert tab.rows("Balance in USD") == [
        *(["Opening balance", "0"], ["+ Billed", "50"], ["\N{MINUS SIGN} Paid", "30"]),
        *(["\N{MINUS SIGN} Credited", "10"], ["Closing balance", "10"]),
    ]
    [row] = rows_of(download("Export", "CSV"), "csv")
    assert [row[name] for name in ("billed", "paid", "credited", "closing_balance")] == [
        "50",
        "30",
        "10",
        "10",
    ]
    balances = Hledger(missing).balances(download("Journal", "hledger"))
    assert balances[row["month"], f"assets:receivable:{debtor.id}", "USD"] == 10

    follow("Balance in USD", "Closing balance")
    shown = [["Credit note", "-10"], ["Payment", "-30"], ["Invoice", "50"]]
    assert tab.rows("Movements") == [*shown, ["Total in USD", "10"]]
    assert [one["amount"] for one in rows_of(download("Export", "CSV"), "csv")] == ["50", "-30", "-10"]
    assert tab.faults() == []
    tab.open(summary)
    follow("Details in USD", "Usage not yet invoiced")
    assert tab.rows("Movements")[-1] == ["Total in USD", "2"]

    tab.page.set_viewport_size(PHONE)
    tab.open(summary)
    follow("Details in USD", "Receivable")
    assert tab.rows("Owed, by days overdue") == [["Abacus", "10", "0", "0", "0", "0", "10"]]
    assert tab.faults() == []
    follow("Owed, by days overdue", "Abacus")
    assert tab.rows("Unpaid invoices")[0] == [debtor.invoice["number"], "50", "10"]
    tab.follow(debtor.invoice["number"])
    assert tab.page.url.endswith(debtor.invoice["id"])


def test_a_tenant_sees_its_own_books_as_the_operator_does(server, debtor):
    server.new_tenant(name="Other", credit="7")
    portal = new_user(server, "read_only", debtor.id)
    for report in ("summary", "ageing", "balances", "movements"):
        own = debtor.get(f"/account/accounting/{report}").json()
        assert (
            own["data"] == server.admin("GET", f"/accounting/{report}?tenant_id={debtor.id}").json()["data"]
        )
        assert {row["tenant_id"] for row in own["data"]} == {debtor.id}
        rows = rows_of(debtor.get(f"/account/exports/{report}", format="jsonl").content, "jsonl")
        assert [{name: row[name] for name in own["data"][0]} for row in reversed(rows)] == own["data"]
        page = portal.get(f"/accounting/{report}".removesuffix("/summary")).text
        assert ("$10.00" in page, "$7.00" in page) == (True, False)
    for report, count in (("payments", 1), ("receivables", 1), ("journal", 10)):
        content = debtor.get(f"/account/exports/{report}").content
        assert [row["tenant_name"] for row in rows_of(content, "csv")] == ["Abacus"] * count
        shown = rows_of(portal.http.get(f"/accounting/export?report={report}").content, "csv")
        assert len(shown) == count
    assert rows_of(debtor.get("/account/exports/payments", method="stripe").content, "csv") == []
    for path, mistake in {
        "/accounting/summary?month=January": "must be a month such as 2027-01",
        "/accounting/summary?to=2027-01-01": "There is no parameter 'to'",
        "/exports/balances?format=hledger": "only for the journal",
    }.items():
        assert mistake in server.admin("GET", path).json()["error"]["message"]
    assert "must be a date" in portal.get("/accounting/balances?through=soon").text
