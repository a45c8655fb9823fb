"""Reviewing, issuing and listing invoices, and changing tenants, as an operator does in a browser."""

import uuid
from decimal import Decimal

import pytest

from tests.support.books import rows_of
from tests.support.browser import PHONE
from tests.support.console import invite

DEAR = {"input": "0", "cache_read": "0", "output": "1000000"}


@pytest.mark.parametrize("new_database_url", ["sqlite"], indirect=True)
def test_what_was_reviewed_is_issued_listed_and_exported(server, new_tab):
    tenant, tab = server.new_tenant(rates=DEAR, purchase_order="PO-1"), new_tab(server)
    tab.join(invite(server)["link"])
    tenant.complete(max_tokens=8, ignore_eos=True)
    for notice in ("Draft created: $8.00 to Acme for", "Nothing is new, so no draft was made"):
        tab.open(f"/invoices/new?tenant_id={tenant.id}")
        click(tab, "Create draft")
        assert notice in text(tab)
    draft_url = tab.page.url

    server.admin("PATCH", f"/tenants/{tenant.id}", json={"tax_percent": "25"}).raise_for_status()
    click(tab, "Finalize", "Finalize")
    assert "The tax has changed from none to “Tax 25%, 2.00 USD”" in text(tab)
    click(tab, "Cancel")
    assert ("This draft is out of date" in text(tab), tab.faults()) == (True, [])
    click(tab, "Refresh the draft", "Discard")
    assert "The draft of $10.00 to Acme for" in text(tab)
    click(tab, "Cancel", "Purchase order")
    tab.page.get_by_label("Purchase order").fill("PO-2")
    click(tab, "Save", "Finalize")
    path = f"/invoices/{draft_url.rpartition('/')[2]}"
    server.admin("PATCH", path, json={"purchase_order": "PO-3"}).raise_for_status()
    click(tab, "Finalize")
    assert "This draft was changed after you opened it" in text(tab)
    click(tab, "Finalize")
    form_url = tab.page.url
    click(tab, "Finalize")
    if "names no seller" in text(tab):  # unless another test has given this server one
        click(tab, "Confirm")
    invoice = server.admin("GET", path).json()
    assert (invoice["total"], invoice["purchase_order"]) == ("10", "PO-3")
    assert f"Invoice finalized as {invoice['number']}: $10.00 to Acme" in text(tab)
    tab.page.goto(form_url)
    assert f"It was issued before, as {invoice['number']}" in text(tab)

    tenant.complete(max_tokens=4, ignore_eos=True)
    second = server.create("/invoices", tenant_id=tenant.id)["id"]
    tab.open(f"/invoices?tenant_id={tenant.id}")
    assert "Drafts that are not issued: 1" in text(tab)
    server.admin("POST", f"/invoices/{second}/finalize").raise_for_status()
    tab.open(f"/invoices/{second}/void")
    assert ", of $5.00 to Acme for" in text(tab)
    click(tab, "Void invoice")
    server.create(f"{path}/credit-notes", reason="Outage", amount="2.5")
    tab.open(f"/invoices?tenant_id={tenant.id}")
    tab.page.get_by_label("Month", exact=True).select_option(index=1)
    click(tab, "Apply")
    assert tab.rows("Totals") == [
        ["Invoices, USD", "1", "8", "2", "10", "7.5"],
        ["Credit notes, USD", "1", "-2", "-0.5", "-2.5"],
        ["Net, USD", "2", "6", "1.5", "7.5"],
        ["Void, USD", "1", "4", "1", "5"],
    ]
    query = tab.page.url.partition("?")[2].replace("status=&", "")
    assert [one["net"]["total"] for one in server.admin("GET", f"/invoices/totals?{query}").json()] == ["7.5"]
    tab.page.set_viewport_size(PHONE)
    assert tab.faults() == []
    for link, total in (("Void, USD", 0), (None, Decimal("7.5"))):
        click(tab, link) if link else tab.page.go_back()
        tab.page.get_by_text("Export", exact=True).click()
        content = tab.download("CSV")[1]
        assert sum(Decimal(row["amount"]) for row in rows_of(content, "csv")) == total
    assert content == server.admin("GET", f"/exports/invoices?{query}").content


def test_a_tenants_forms_say_what_will_happen(server, owner):
    name = f"Twin {uuid.uuid4().hex[:8]}"
    first = server.create("/tenants", name=name, currency="MNT")
    assert [one["kind"] for one in first["warnings"]] == ["unpriced_currency"]
    asked = owner.submit("/tenants/new", name=name.upper(), currency="MNT")
    assert f"There is already a tenant called {name}" in asked.text
    assert "No model has a list price in MNT" in asked.text

    path = f"/tenants/{first['id']}"
    plan = server.create("/plans", name=name, currency="MNT", monthly_fee="99")
    asked = owner.submit(f"{path}/edit", plan_id=plan["id"], billing="prepaid")
    assert f"{name} joins the plan {name}, at MNT 99.00 a month." in asked.text
    assert f"{name} becomes prepaid" in asked.text
    assert server.admin("GET", path).json()["plan_id"] is None
    assert f"Saved {name}: Billing, Plan." in owner.send(f"{path}/edit", asked).text
    assert "Nothing was changed." in owner.submit(f"{path}/edit").text
    assert f"Saved {name}: Purchase order." in owner.submit(f"{path}/edit", purchase_order="PO-9").text
    usage = [link for link in owner.get(path).links if link.startswith("/usage") and "range=" in link]
    assert [owner.get(link).status for link in usage] == [200, 200]
    assert "still billed for the plan" in owner.get(f"{path}/suspend").text
    notices = "is suspended", "was suspended already", "is resumed", "was not suspended"
    for action, notice in zip(("suspend", "suspend", "resume", "resume"), notices, strict=True):
        assert f"{name} {notice}." in owner.do(f"{path}/{action}").text


def click(tab, *names):
    """With the mouse, which is quicker than the keyboard of `Tab.follow`."""
    for name in names:
        link, button = (tab.page.get_by_role(role, name=name, exact=True) for role in ("link", "button"))
        with tab.page.expect_navigation():
            link.or_(button).last.click()


def text(tab):
    return tab.page.locator("main").inner_text()
