"""From a stranger's first visit to the statement in its mailbox, with the operator doing nothing."""

import base64
import os
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from benchmarks.shifted_clock import FILE_VARIABLE, set_clock
from harness.programs import wait_for
from tests.support import name_server
from tests.support.browser import PHONE
from tests.support.console import PASSWORD
from tests.support.mail import link_in, text_of
from tests.support.openid import CLIENT_ID, CLIENT_SECRET
from tests.support.real_provider import running_provider
from tests.support.self_service import running_self_service
from tests.support.server import MODEL, RATES, Tenant
from tests.support.sign_ups import image_file
from tests.support.stripe_server import signed

ADA = "ada@acme.test"


@pytest.fixture
def names():
    with name_server.running_name_server() as server:
        yield server


@pytest.fixture
def shop(tmp_path, postgres, redis_url, names, pytestconfig):
    """A server of its own, since its month is going to end, as the operator has set it up."""
    (program := tmp_path / "saltgate").write_text(
        f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m {name_server.__name__} "$@"\n'
    )
    program.chmod(0o755)
    set_clock(tmp_path / "clock", datetime.now(UTC))
    env = {
        FILE_VARIABLE: str(tmp_path / "clock"),
        name_server.PORT_VARIABLE: str(names.port),
        "PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], str(pytestconfig.rootpath)]),
    }
    with running_self_service(tmp_path, postgres.new_database(), redis_url, env=env, program=program) as shop:
        server = shop.server
        server.create("/prices", model=MODEL, per_million=RATES | {"input": "1000", "output": "2000000"})
        plans = [server.create("/plans", name=name)["id"] for name in ("Hobby", "Team")]
        for path, settings in {
            "/billing": {"seller": {"name": "Nimbus AB"}},
            "/brand": {"name": "Nimbus", "logo": base64.b64encode(image_file()).decode()},
            "/sign-up-settings": {"plan_ids": plans, "trial_credit": "1"},
        }.items():
            server.admin("PATCH", path, json=settings).raise_for_status()
        yield shop


def send(tab, button, typed):
    for label, text in typed.items():
        tab.fill(label, text)
    tab.click(button)


def sign_up(tab, shop):
    wait_for(lambda: "Team" in shop.server.http.get("/console/price-list").text)
    tab.open("/price-list")
    assert (tab.rows("Models")[0][:3], tab.faults()) == ([MODEL, "1000", "2000000"], [])
    tab.page.set_viewport_size(PHONE)
    assert tab.faults() == []
    tab.click("Sign up")
    assert tab.faults() == []
    send(tab, "Send the link", {"Email": ADA})
    tab.page.goto(link_in(shop.mailbox.wait_for(ADA, "Confirm your address for Nimbus")))
    assert tab.faults() == []
    tab.page.get_by_label("Plan").select_option(label="Team")
    passwords = {"New password": PASSWORD, "New password, again": PASSWORD}
    send(tab, "Open the account", {"Company or project": "Acme"} | passwords)
    assert tab.faults() == []
    tenant = Tenant("", "", tab.page.locator("#secret").inner_text(), shop.server)
    tab.click("Go to the portal")
    expect(tab.page).to_have_title("Overview · Nimbus")
    tenant.id = wait_for(lambda: tenant.get("/account").json().get("id"))
    return tenant


def set_up_provider(tab, issuer, tenant, names):
    tab.open(f"/tenants/{tenant.id}/users/sign-in/provider")
    provider = {"Issuer": issuer, "Client ID": CLIENT_ID, "Client secret": CLIENT_SECRET}
    send(tab, "Save", provider | {"Domains": "acme.test", "Values and roles": "admins = owner"})
    name, text = tab.page.locator("dd", has_text="TXT record").locator("code").all_inner_texts()
    names.records[name] = text
    tab.click("Prove a domain", "Look it up")
    expect(tab.page.get_by_role("status")).to_contain_text("acme.test is confirmed")


def sign_in_through_provider(tab):
    tab.open("/sign-in")
    tab.click("Sign in through your company")
    tab.fill("Work email", ADA)
    tab.press("Continue")
    tab.click("Allow")


def pay_and_save_the_card(tab, shop):
    tab.click("Balance", "Top up")
    tab.page.get_by_label("Card").select_option("True")
    send(tab, "Continue", {"Amount": "15"})
    tab.click("Pay $15.00 at Stripe", "Pay 1500")
    for body, signature in map(signed, shop.stripe.account.events):
        headers = {"stripe-signature": signature}
        shop.server.http.post("/webhooks/stripe", content=body, headers=headers).raise_for_status()
    shop.mailbox.wait_for(ADA, "Receipt for 15.00 USD")
    wait_for(lambda: "4242" in tab.page.reload().text())


def test_a_stranger_signs_up_pays_is_topped_up_and_gets_the_statement(
    shop, npm_clients, names, new_tab, tmp_path, run
):
    server, mailbox = shop.server, shop.mailbox
    set_up_until = server.admin("GET", "/audit").json()["data"][0]["id"]
    tenant = sign_up(tab := new_tab(server), shop)
    callback = f"{server.url}/console/sign-in/callback/{tenant.id}"
    with running_provider(callback, sub="ada", email=ADA, email_verified=True, groups=["admins"]) as issuer:
        set_up_provider(tab, issuer, tenant, names)
        sign_in_through_provider(tab := new_tab(server))

    pay_and_save_the_card(tab, shop)
    assert tab.figure("Balance") == "16"
    tab.click("Turn on")
    send(tab, "Turn on", {"Threshold": "10", "Amount": "20", "Monthly cap": "100"})
    tab.click("Confirm")
    tab.errors[:] = [one for one in tab.errors if not one.startswith((issuer, shop.stripe.url))]

    # A worker may take a second to hear of the payment.
    answer = wait_for(lambda: tenant.complete(prompt="a" * 1000, max_tokens=4).json().get("saltgate"), 10)
    assert answer["cost"] == "9"
    mailbox.wait_for(ADA, "Receipt for 20.00 USD")
    tab.page.reload()
    assert tab.figure("Balance") == "27"

    next_month = (datetime.now(UTC).replace(day=1) + timedelta(32)).replace(day=1, hour=1)
    set_clock(tmp_path / "clock", next_month)
    mail = mailbox.wait_for(ADA, "Statement", seconds=120)
    [statement], [attachment] = tenant.get("/account/invoices").json()["data"], mail.iter_attachments()
    assert (statement["number"] in mail["subject"], statement["amount_remaining"]) == (True, "0")
    assert ("Total: 8.00 USD" in text_of(mail), attachment.get_content()[:5]) == (True, b"%PDF-")
    assert [one["amount"] for one in shop.stripe.account.all("payment_intent")] == [1500, 2000]

    log = server.admin("GET", "/audit").json()["data"]
    actors = {one["actor"] for one in log if one["id"] > set_up_until}
    assert "sign-up" in actors
    assert [one for one in actors if one.startswith(("admin-key", "cli"))] == []
    with ThreadPoolExecutor(1) as thread:  # Playwright keeps an event loop running in this one
        assert "Differences: 0" in thread.submit(run, ["reconcile", *server.store_options]).result().output
