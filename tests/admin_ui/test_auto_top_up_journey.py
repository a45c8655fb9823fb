"""Automatic top-up through the portal, the console, both APIs and the commands, with two workers."""

import json

from harness.programs import wait_for
from tests.support.console import new_user
from tests.support.server import RATES, bearer, code_of
from tests.support.stripe_server import signed

TERMS = {"threshold": "10", "amount": "20", "monthly_cap": "60"}


def test_a_tenant_turns_it_on_and_the_operator_can_only_stop_it(self_service, run):
    server, account = self_service.server, self_service.stripe.account
    tenant = server.new_tenant(billing="prepaid", rates=RATES, email="ap@top-up.example")
    base, manager = f"/tenants/{tenant.id}", tenant.with_new_key(management=True)
    user, operator = new_user(server, "billing", tenant.id), new_user(server, "billing")

    def call(who, method, path, body=None):
        return server.http.request(method, f"/v1/account/{path}", headers=bearer(who.secret), json=body)

    def state():
        return server.admin("GET", f"{base}/auto-top-up").json()

    def check_out(last4):
        with self_service.stripe.lock:
            account.check_out(account.all("checkout.session", client_reference_id=tenant.id)[-1], last4=last4)
            body, signature = signed(account.events[-1])
        server.http.post("/webhooks/stripe", content=body, headers={"stripe-signature": signature})
        wait_for(lambda: (state()["card"] or {}).get("last4") == last4)

    user.do(f"{base}/top-up", amount="5", save_card="True")
    check_out("4242")
    page = {"success_url": "https://shop.invalid"}
    for request in (
        ("PUT", "auto-top-up", TERMS),
        ("DELETE", "auto-top-up"),
        ("POST", "card", page),
        ("DELETE", "card"),
    ):
        assert code_of(call(tenant, *request)) == (403, "management_key_required")
    asked = user.submit(f"{base}/auto-top-up", **TERMS).html
    assert ("Visa ending in 4242 is charged" in asked, state()["status"]) == (True, "off")
    user.do(f"{base}/auto-top-up", **TERMS)
    wait_for(lambda: state()["charged_this_month"] == "20")
    assert tenant.get("/account/balance").json()["balance"] == "25"
    assert "Visa ending in 4242, expires 12/2034" in operator.get(f"{base}/balance").html

    operator.do(f"{base}/auto-top-up/stop", reason="<b>Asked</b>")
    assert "The operator stopped it. Reason: &lt;b&gt;Asked" in user.get(f"{base}/balance").html
    self_service.mailbox.wait_for("ap@top-up.example", "Automatic top-up")
    assert call(manager, "PUT", "auto-top-up", TERMS).json()["status"] == "on"
    assert server.admin("POST", f"{base}/auto-top-up/stop").json()["cause"] == "operator"
    call(manager, "PUT", "auto-top-up", TERMS).raise_for_status()
    run(["payments", "stop-auto-top-up", tenant.id, *server.store_options])
    shown = json.loads(run(["payments", "auto-top-up", tenant.id, *server.store_options]).output)
    assert (shown, shown["status"]) == (tenant.get("/account/auto-top-up").json(), "stopped")

    assert "Enter the card" in user.do(f"{base}/card").html
    call(manager, "POST", "card", page).raise_for_status()
    check_out("1111")
    user.do(f"{base}/auto-top-up/off")
    user.do(f"{base}/card/remove")
    assert (state()["status"], state()["card"]) == ("off", None)
    log = server.admin("GET", "/audit", params={"tenant_id": tenant.id}).json()["data"]
    assert {one["action"] for one in log} >= {
        *("card.request", "card.save", "card.remove"),
        *("auto_top_up.set", "auto_top_up.stop", "auto_top_up.turn_off"),
    }
