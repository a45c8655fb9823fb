"""The console's money agrees with admission and with the invoices."""

from decimal import Decimal

from tests.support.console import invite, new_user
from tests.support.server import serve_upstream
from tests.support.things import FAR_OFF, new_invoice

DEAR = {"input": "0", "cache_read": "0", "output": "1000000"}


def test_what_is_left_to_spend_has_room_for_the_tax(server, owner):
    tenant = server.new_tenant(credit="110", tax_percent="25", rates=DEAR)
    tenant.complete(max_tokens=80, ignore_eos=True)
    text = owner.get(f"/tenants/{tenant.id}/balance").text
    assert "$8.00" in text.partition("Left to spend")[2].partition("after setting aside 25% tax")[0]
    assert "$8.00 left to spend" in new_user(server, "read_only", tenant.id).get("/").text


def test_a_debt_is_written_off_once(server, owner):
    tenant = server.new_tenant(rates=DEAR)
    balance, path = (f"/tenants/{tenant.id}/{page}" for page in ("balance", "write-off"))
    assert path not in owner.get(balance).links
    tenant.complete(max_tokens=4, ignore_eos=True)
    assert path in owner.get(balance).links
    form = owner.get(path)
    assert "Up to $4.00 can be written off" in form.text
    assert "At most 4.00 USD" in owner.send(path, form, amount="5").text
    asked = owner.send(path, form, amount="1.50")
    assert "This writes off $1.50 for Acme." in asked.text
    assert "Wrote off $1.50 for Acme." in owner.send(path, asked).text
    assert "already used for a write-off of 1.50 USD" in owner.send(path, asked).text
    assert tenant.balance() == "-2.5"


def test_a_credit_note_and_a_promotion_are_reversed_with_name_and_amount(server, owner, tenant):
    invoice_id = new_invoice(server, tenant)
    note = server.create(f"/invoices/{invoice_id}/credit-notes", reason="Outage", amount="0.10")
    before = Decimal(tenant.balance())
    gifts = [
        server.create(f"/tenants/{tenant.id}/promotions", amount="5", reference=one, expires_at=FAR_OFF)
        for one in "ab"
    ]
    text = owner.do(f"/credit-notes/{note['id']}/reverse", reason="Mistyped").text
    assert f"which reverses {note['number']} of $0.10, for Acme." in text
    text = owner.do(f"/promotions/{gifts[0]['id']}/reverse", reason="Mistyped").text
    assert "Took back $5.00 of promotional credit for Acme." in text
    server.admin("POST", f"/promotions/{gifts[1]['id']}/reverse", json={"reason": "x"}).raise_for_status()
    assert Decimal(tenant.balance()) == before - Decimal("0.10")


def test_an_invoice_keeps_its_dates_when_the_time_zone_changes(tmp_path, upstream):
    with serve_upstream(tmp_path, upstream) as server:
        tenant, owner = server.new_tenant(rates=DEAR), new_user(server)
        tenant.complete()
        invoice_id = server.create("/invoices", tenant_id=tenant.id)["id"]
        server.admin("POST", f"/invoices/{invoice_id}/finalize").raise_for_status()
        shown = set()
        for zone in ("UTC", "Pacific/Kiritimati", "Etc/GMT+12"):  # one of them always has another date
            server.admin("PATCH", "/billing", json={"timezone": zone}).raise_for_status()
            pages = owner.get("/invoices"), owner.get(f"/invoices/{invoice_id}")
            shown.add(tuple(page.text.replace(zone, "UTC") for page in pages))
        assert len(shown) == 1


def test_a_tenant_changes_the_details_on_its_invoices_and_no_more(server, tenant):
    payer, path = new_user(server, "billing", tenant.id), f"/tenants/{tenant.id}/billing-details"
    stranger = invite(server, "owner", tenant.id)["user"]["email"]
    assert payer.submit(path, email=stranger).status == 400
    payer.send(path, payer.get(path), tax_percent="5", billing="postpaid", credit_limit="9")
    payer.do(path, legal_name="Acme AB", address="Box 1", email=payer.email)
    found = server.admin("GET", f"/tenants/{tenant.id}").json()
    names = "legal_name", "address", "email", "credit_limit", "tax_percent"
    assert [found[name] for name in names] == ["Acme AB", "Box 1", payer.email, None, None]
    assert payer.submit(path, email="").status == 400
