"""Own prices, discounts and corrections, in the browser. Their rules are tested in tests/billing."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import PHONE
from tests.support.console import invite, new_user
from tests.support.server import MODEL

pytestmark = pytest.mark.parametrize("new_database_url", ["sqlite"], indirect=True, scope="session")

LATER = "2999-01-01T00:00"


@pytest.fixture
def tab(server, new_tab):
    tab = new_tab(server)
    tab.join(invite(server)["link"])
    return tab


def click(tab, *names):
    """With the mouse, since the Tab key takes long to cross the price form."""
    for name in names:
        link, button = (tab.page.get_by_role(role, name=name, exact=True) for role in ("link", "button"))
        with tab.page.expect_navigation():
            link.or_(button).last.click()


def input_rates(tab, table):
    return [row[1] for row in tab.rows(table)]


def test_a_tenants_price_is_corrected_withdrawn_and_ended_and_a_discount_follows(server, tenant, tab):
    page, prices = tab.page, f"/prices?tenant_id={tenant.id}&model={MODEL}"
    asked = page.get_by_role("alert")
    for rate in ("20", "2"):
        tab.open(f"/prices/new?tenant_id={tenant.id}&model={MODEL}")
        page.get_by_label("Input", exact=True).fill(rate)
        page.get_by_label("Starts").fill(LATER)
        click(tab, "Set price")
        expect(asked).to_contain_text(f"pays its own price (input {rate}.00 and output 5.00 USD a million)")
        warned = asked.inner_text()
        click(tab, "Confirm")
    assert "scheduled for the same moment (input 20.00" in warned
    tab.open(prices)
    assert input_rates(tab, "Scheduled changes") == ["2"]
    click(tab, f"Withdraw {MODEL}")
    expect(page.locator(".intro")).to_contain_text("pays its own price (input 1.00")
    click(tab, "Withdraw")
    tab.open(prices)
    assert (input_rates(tab, "In force"), tab.rows("Scheduled changes")) == (["1"], [])

    click(tab, "Discounts", "Give a discount")
    tab.type("Off the list price", "25")
    tab.follow("Give discount")
    expect(asked).to_contain_text(f"has its own price for {MODEL}, which applies instead")
    click(tab, "Confirm")
    assert (tab.rows("Discounts")[0][1], tab.faults()) == ("25", [])

    name = server.admin("GET", f"/tenants/{tenant.id}").json()["name"]
    about = f"{MODEL} for {name}"
    tab.open(prices)
    click(tab, f"End {about}")
    page.get_by_label("Ends").fill(LATER)
    click(tab, "End price")
    expect(asked).to_contain_text(f"From 1 January 2999 at 00:00 UTC, {name} pays the list price less 25%")
    click(tab, "Confirm")
    tab.open(prices)
    assert (input_rates(tab, "In force"), input_rates(tab, "Scheduled changes")) == (["1"], ["0.075"])
    page.set_viewport_size(PHONE)
    assert tab.faults() == []
    click(tab, f"Cancel end {about}", "Cancel the end")
    tab.open(prices)
    assert tab.rows("Scheduled changes") == []
    click(tab, f"End {about}", "End price", "Confirm")
    tab.open(prices)
    assert input_rates(tab, "In force") == ["0.075"]

    portal = new_user(server, tenant_id=tenant.id)
    assert "List price less 25%" in portal.get("/prices").text
    assert "25%" in portal.get("/prices/discounts").text
    assert "25%" not in new_user(server, tenant_id=server.new_tenant().id).get("/prices/discounts").text


def test_a_discount_is_ended_or_withdrawn_and_each_notice_is_true(server, owner, tenant):
    given = server.create("/discounts", tenant_id=tenant.id, percent="5", effective_from=f"{LATER}:00Z")
    path = f"/prices/discounts/{given['id']}"
    assert "has not started by then" in owner.submit(f"{path}/end").text
    assert "End set. From 1 February 2999" in owner.do(f"{path}/end", at="2999-02-01T00:00").text
    assert "nothing was changed" in owner.submit(f"{path}/end").text
    assert "End cancelled" in owner.do(f"{path}/cancel-end").text
    assert "nothing was changed" in owner.do(f"{path}/cancel-end").text
    assert "Discount withdrawn" in owner.do(f"{path}/withdraw").text
    assert "withdrawn already" in owner.do(f"{path}/withdraw").text
