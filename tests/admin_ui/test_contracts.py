"""Plans, commitments and fixed charges in Chromium, the API and commands."""

import uuid

import pytest
from playwright.sync_api import expect

from tests.support.browser import PHONE
from tests.support.commands import answer, said
from tests.support.console import invite, new_user
from tests.support.things import new_invoice


def test_the_api_and_commands_keep_a_contract(server, tenant, run):
    def command(*words):
        return run([*words, *server.store_options])

    name = uuid.uuid4().hex
    plan = answer(command("plans", "create", name, "--discount-band", "1000:5%", "--discount-band", "2000:9"))
    assert plan["discount_bands"][1] == {"from_usage": "2000", "percent": "9"}
    assert "such as" in said(command("plans", "create", "Bad", "--discount-band", "5%"), 2)
    assert (
        answer(command("plans", "correct", name, "--discount-band", "none", "--reason", "x"))[
            "discount_bands"
        ]
        == []
    )
    server.admin("PATCH", f"/tenants/{tenant.id}", json={"plan_id": plan["id"]}).raise_for_status()
    assert [one["id"] for one in answer(command("plans", "tenants", name))] == [tenant.id]
    assert server.create("/plans", name=name.upper())["warnings"][0]["kind"] == "duplicate_name"
    assert "Warning: There is already a plan" in command("plans", "create", name).stderr

    commitment = answer(command("contracts", "commit", tenant.id, "900", "--months", "3"))["id"]
    answer(command("contracts", "correct", commitment, "--amount", "90", "--reason", "Typo"))
    [event] = server.admin("GET", f"/audit?tenant_id={tenant.id}&limit=1").json()["data"]
    assert (event["before"], event["details"]) == ({"amount": "900"}, {"amount": "90", "reason": "Typo"})
    once = answer(command("contracts", "charge", tenant.id, "Set-up", "5", "--quantity", "2"))["id"]
    monthly = answer(
        command("contracts", "charge", tenant.id, "GPU", "7", "--recurring", "--starts-at", "2030-01-01")
    )["id"]
    assert answer(command("contracts", "end", monthly, "--at", "2030-02-01"))["ends_at"].startswith("2030-0")
    assert answer(command("contracts", "end", monthly, "--at", "none"))["ends_at"] is None
    assert server.admin("POST", f"/fixed-charges/{once}/end").status_code == 400
    own = tenant.get("/account/contract").json()
    assert own == answer(command("contracts", "show", tenant.id))
    assert (own["commitments"][0]["remaining"], own["fixed_charges"][1]["unbilled"]) == ("90", "10")
    assert answer(command("contracts", "withdraw", once, "--reason", "Waived"))["unbilled"] == "0"
    assert answer(command("contracts", "cancel", commitment, "--reason", "Waived"))["status"] == "cancelled"


def test_a_tenant_sees_its_contract_and_no_draft(server, tenant):
    server.create(f"/tenants/{tenant.id}/fixed-charges", description="Set-up", unit_amount="40")
    draft = server.create("/invoices", tenant_id=tenant.id)["id"]
    page = new_user(server, "owner", tenant.id).get(f"/tenants/{tenant.id}/contract")
    assert page.figures == ["40", "0", "40"]
    assert draft not in page.html


@pytest.mark.parametrize("new_database_url", ["sqlite"], indirect=True, scope="session")
def test_an_operator_enters_a_contract_and_mends_its_mistakes(server, new_tab):
    name, tab = uuid.uuid4().hex[:8], new_tab(server)
    page, first = tab.page, server.create("/plans", name=name)

    def shows(text):
        expect(page.locator("main")).to_contain_text(text)

    tab.join(invite(server)["link"])
    tab.open("/plans/new")
    tab.type("Name", name)
    tab.type("Bands", "0.01: 10%\n1000: 20%")
    tab.follow("Create plan")
    shows(f"There is already a plan called {name} ({first['id']})")
    tab.follow("Confirm")
    plan = server.admin("GET", "/plans").json()["data"][0]
    tenant = server.new_tenant(name="Acme", plan_id=plan["id"])
    tab.open(f"/plans/{plan['id']}/tenants")
    tab.follow("Acme", "Contract", "New commitment")
    tab.type("Amount", "5000")
    tab.follow("Add commitment")
    shows("Acme will commit to 5,000.00 USD for 20")
    tab.follow("Confirm", "New charge")
    tab.type("Description", "Set-up")
    tab.type("Quantity", "2")
    tab.type("Unit amount", "125")
    tab.follow("Add charge")
    shows("Acme will be billed 250.00 USD for Set-up")
    tab.follow("Confirm")

    invoice = server.admin("GET", f"/invoices/{new_invoice(server, tenant)}").json()
    usage = sum(float(line["amount"]) for line in invoice["lines"] if line["kind"] in ("usage", "discount"))
    page.reload()
    assert (
        float(tab.figure("Used")) == pytest.approx(usage) == pytest.approx(5000 - float(tab.figure("Left")))
    )
    assert tab.rows("Charges") == [["Set-up", "250", "2", "125", "250", "0"]]
    assert tab.faults() == []
    page.set_viewport_size(PHONE)
    assert tab.faults() == []

    tab.follow("Withdraw Set-up")
    tab.type("Reason", "Waived")
    tab.choose("Give back what was billed", "Now")
    tab.follow("Withdraw")
    shows("Acme's charge of 250.00 USD for Set-up will be withdrawn. A credit note gives back 250.00 USD")
    assert tenant.get("/account/credit-notes").json()["data"] == []
    tab.follow("Confirm")
    assert [one["total"] for one in tenant.get("/account/credit-notes").json()["data"]] == ["250"]

    tab.open(f"/plans/{plan['id']}/correct")
    tab.type("Reason", "Typo")
    tab.type("Bands", "")
    tab.follow("Correct")
    [discount] = [-float(line["amount"]) for line in invoice["lines"] if line["kind"] == "discount"]
    shows(f"next invoices change by this before tax: Acme {discount:.2f} USD")
    tab.follow("Confirm")
    shows(f"Plan {name} corrected.")


def test_the_other_forms_say_what_they_do(server, owner, tenant):
    base = f"/tenants/{tenant.id}"
    charge = server.create(
        f"{base}/fixed-charges",
        description="GPU",
        unit_amount="100",
        kind="recurring",
        starts_at="2025-01-01T00:00:00Z",
    )
    done = owner.do(f"/fixed-charges/{charge['id']}/end", ends_at="2025-03-01T00:00")
    assert "ends at 2025-03-01 00:00. The next invoice bills 200.00 USD" in done.text
    commitment = server.create(f"{base}/commitments", amount="900", months=1, first_month="2025-01")
    assert commitment["warnings"][0]["kind"] == "term_is_over"
    done = owner.do(f"/commitments/{commitment['id']}/correct", amount="90", reason="Typo")
    assert "is now 90.00 USD for 2025-01. The next invoice bills 90.00 USD" in done.text
    assert "is cancelled" in owner.do(f"/commitments/{commitment['id']}/cancel", reason="Unsigned").text
    assert "Nothing was changed" in owner.do(f"/plans/{server.create('/plans', name='Same')['id']}/edit").text
