"""Entering, correcting and paying money in the browser."""

import re

import pytest
from playwright.sync_api import expect

from harness.programs import wait_for
from tests.support.browser import PHONE
from tests.support.console import invite
from tests.support.server import MODEL
from tests.support.stripe_server import signed

on_one_database = pytest.mark.parametrize("new_database_url", ["sqlite"], indirect=True, scope="session")


def billed(server, tenant, amount):
    """An issued invoice for one token of output at that price."""
    rates = {"input": "0", "cache_read": "0", "output": f"{amount}e6"}
    server.create("/prices", model=MODEL, tenant_id=tenant.id, per_million=rates)
    tenant.complete(max_tokens=1).raise_for_status()
    draft = server.create("/invoices", tenant_id=tenant.id)
    return server.admin("POST", f"/invoices/{draft['id']}/finalize").raise_for_status().json()


def send(tab, button, **typed):
    for label, text in typed.items():
        tab.type(label, text)
    tab.follow(button)
    return tab.page.get_by_role("alert")


@on_one_database
def test_a_mistyped_payment_is_warned_of_reversed_and_entered_rightly(server, new_tab):
    tenant, tab = server.new_tenant(name="Bolt"), new_tab(server)
    first, second = billed(server, tenant, "14.25"), billed(server, tenant, "65.25")
    notice = tab.page.get_by_role("status")
    tab.join(invite(server)["link"])
    tab.open(f"/invoices/{first['id']}/pay")
    asked = send(tab, "Record payment", Amount="1425", Reference="wire-7")
    expect(asked).to_contain_text("1,425.00 USD is more than the 14.25 USD")
    expect(asked).to_contain_text("This records a payment of $1,425.00 for Bolt.")
    assert tenant.balance() == "-79.5"
    tab.follow("Confirm", "Payment")
    assert tab.rows("What it settled") == [[first["number"], "14.25"], [second["number"], "65.25"]]
    tab.follow("Reverse")
    expect(send(tab, "Reverse", Reason="Mistyped")).to_contain_text(
        f"Unpaid on {second['number']}: from $0.00 to $65.25."
    )
    tab.follow("Confirm")
    expect(notice).to_contain_text("Reversed the payment of $1,425.00 for Bolt.")

    tab.open(f"/invoices/{first['id']}/pay")
    send(tab, "Record payment", Reference="wire-7")
    tab.follow("Confirm")
    expect(notice).to_contain_text("Recorded a payment of $14.25 for Bolt.")
    tab.open(f"/invoices/{first['id']}/pay")
    refused = send(tab, "Record payment", Amount="14.25", Reference="wire-7")
    expect(refused).to_contain_text(f"already used for a payment of 14.25 USD for {first['number']}")
    assert "409" in tab.errors.pop()
    tab.open(f"/payments?tenant_id={tenant.id}&kind=payment")
    assert [amount for _, amount in tab.rows("Payments")] == ["14.25", "-1425", "1425", "14.25"]
    tab.open(f"/audit?tenant_id={tenant.id}")
    expect(tab.page.get_by_role("main")).to_contain_text("Mistyped")


@on_one_database
def test_an_invoice_and_the_balance_page_show_one_amount_owed(server, new_tab):
    tenant, tab = server.new_tenant(tax_percent="25"), new_tab(server)
    invoice, forgiven = billed(server, tenant, "52.2"), billed(server, tenant, "4")
    server.admin("POST", f"/invoices/{invoice['id']}/pay", json={"amount": "30"}).raise_for_status()
    server.create(f"/invoices/{invoice['id']}/credit-notes", reason="Outage", amount="10")
    server.create(f"/invoices/{forgiven['id']}/credit-notes", reason="Goodwill")
    tenant.complete(max_tokens=1).raise_for_status()
    tab.join(invite(server)["link"])
    tab.open(f"/invoices/{invoice['id']}")
    assert tab.figure("Amount due") == "25.25"
    expect(tab.page.locator(".totals > :last-child")).to_have_text(re.compile(r"Amount due\s*25\.25 USD"))
    assert tab.rows("Payments and credits") == [["Payment", "30"], ["Credit note", "10"]]
    tab.open(f"/invoices/{forgiven['id']}")
    expect(tab.page.locator("h1 .badge")).to_have_text("Credited")

    tab.open(f"/tenants/{tenant.id}/balance")
    assert [amount for _, amount in tab.rows("What is owed")] == ["25.25", "5", "30.25"]
    assert [amount for _, amount in tab.rows("From the balance to what is owed")] == ["29.25", "1", "30.25"]
    owed = tenant.get("/account/owed").json()
    assert (owed["total"], owed["currency"]) == ("30.25", "USD")
    assert owed == server.admin("GET", f"/tenants/{tenant.id}/owed").json()


def test_a_portal_tops_up_and_pays_an_invoice_at_stripe(server_with_stripe, new_tab):
    server, account, _ = server_with_stripe

    def pay(tab, link, units):
        tab.follow(link, f"Pay {units}")
        tab.errors[:] = [one for one in tab.errors if not one.startswith(account.pages_url)]
        for body, signature in map(signed, account.events):
            server.http.post(
                "/webhooks/stripe", content=body, headers={"stripe-signature": signature}
            ).raise_for_status()

    def shown(invoice):
        return server.admin("GET", f"/invoices/{invoice['id']}").json()

    prepaid, tab = server.new_tenant(billing="prepaid", credit="78.86"), new_tab(server, viewport=PHONE)
    bounced = server.create(f"/tenants/{prepaid.id}/credits", amount="1000", reference="bounced")
    statement = billed(server, prepaid, "97.87")
    server.create(f"/payments/{bounced['id']}/reverse", reason="It bounced")
    tab.join(invite(server, "billing", prepaid.id)["link"])
    tab.open(f"/tenants/{prepaid.id}/balance")
    assert (tab.figure("Unpaid invoices"), tab.figure("Balance")) == ("19.01", "-19.01")
    tab.open("/invoices?status=finalized")
    assert tab.rows("Invoices")[0][::2] == [statement["number"], "19.01"]
    tab.open(f"/tenants/{prepaid.id}/top-up")
    send(tab, "Continue", Amount="50")
    pay(tab, "Pay $50.00 at Stripe", 5000)
    wait_for(lambda: shown(statement)["settled_as"] == "paid")
    tab.page.reload()
    assert (tab.figure("Unpaid invoices"), tab.figure("Left to spend")) == ("0", "30.99")

    postpaid, tab = server.new_tenant(), new_tab(server)
    invoice = billed(server, postpaid, "65.25")
    wait_for(lambda: shown(invoice)["payment_url"])
    tab.join(invite(server, "billing", postpaid.id)["link"])
    tab.follow("Invoices", invoice["number"])
    pay(tab, "Pay at Stripe", 6525)
    wait_for(lambda: shown(invoice)["settled_as"] == "paid")
    tab.open(f"/invoices/{invoice['id']}")
    assert (tab.figure("Amount due"), tab.rows("Payments and credits")) == ("0", [["Payment", "65.25"]])
    [payment] = postpaid.get("/account/payments", method="stripe").json()["data"]
    refusal = server.admin("POST", f"/payments/{payment['id']}/reverse", json={"reason": "Mistyped"})
    assert (refusal.status_code, "Refund a payment there" in refusal.text) == (409, True)
