"""OpenID providers, one-time codes and sessions, on two workers."""

import json
import re
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from html import unescape

import pyotp
import pytest
from playwright.sync_api import expect

from tests.support.browser import PHONE, WIDE
from tests.support.console import PASSWORD, Page, Visitor, invite, new_user, users_command
from tests.support.mail import link_in
from tests.support.openid import CLIENT_SECRET, running_issuer


@pytest.fixture
def issuer():
    with running_issuer() as running:
        yield running


def person_at(issuer, domain, *groups):
    """Signs a new person in at the provider, and returns the address."""
    subject = uuid.uuid4().hex
    issuer.person = {"sub": subject, "email": f"{subject[:8]}@{domain}", "groups": groups}
    return issuer.person["email"]


def through_provider(visitor):
    page = visitor.submit("/sign-in/provider", email=visitor.email)
    [there] = re.findall(r'content="0; url=([^"]+)"', page.html)
    [back] = re.findall(r'href="([^"]+)"', visitor.http.get(unescape(there)).text)
    return Page(visitor.http.get(unescape(back), follow_redirects=True))


def enrol(user):
    page = user.get("/account/codes/new")
    app = pyotp.TOTP(page.fields["app_secret"])
    page = user.send("/account/codes/new", page, code=app.now(), current=PASSWORD)
    return app, re.findall(r"\b(?:[a-z2-7]{4}-){3}[a-z2-7]{4}\b", page.text)


def test_a_company_sets_up_its_provider_and_requires_it_and_codes(self_service, issuer, new_tab):
    server, domain = self_service.server, f"a{uuid.uuid4().hex[:8]}.test"
    tenant = server.new_tenant()
    path, owner = f"/tenants/{tenant.id}/users/sign-in", new_user(server, "owner", tenant.id)
    typed = {"issuer": issuer.url, "client_id": "saltgate", "client_secret": CLIENT_SECRET, "domains": domain}
    assert owner.submit(f"{path}/provider", **typed, roles="admins = boss").status == 400
    waiting = owner.do(f"{path}/provider", **typed, roles="admins = owner\r\ncn=finance = Billing")
    assert f"TXT record at _saltgate.{domain}" in waiting.text
    email = person_at(issuer, domain, "admins")
    assert "No provider" in Visitor(server).submit("/sign-in/provider", email=email).text
    assert owner.get(f"{path}/confirm").status == 403
    new_user(server).do(f"{path}/confirm", domain=domain)
    assert server.admin("POST", f"/tenants/{tenant.id}/sign-in/domains/{domain}/confirm").json()[
        "confirmed_at"
    ]
    owner.do(f"{path}/rules", requires_provider="True")
    shown = [owner.get(f"{path}/provider").html, server.admin("GET", f"/tenants/{tenant.id}/sign-in").text]
    assert CLIENT_SECRET not in "".join([*shown, server.admin("GET", "/audit").text])
    server.admin("PATCH", f"/tenants/{tenant.id}/sign-in", json={"requires_codes": True}).raise_for_status()

    tab = new_tab(server)
    tab.open("/usage")
    tab.click("Sign in through your company")
    tab.fill("Work email", email)
    tab.press("Continue")
    tab.click("Allow")
    tab.errors[:] = [one for one in tab.errors if not one.startswith(issuer.front)]
    expect(tab.page.get_by_role("heading", level=1)).to_have_text("Set up one-time codes")
    tab.fill("Code", pyotp.TOTP(tab.page.locator("#secret").inner_text()).now())
    tab.click("Turn on")
    assert len(tab.page.locator("#secret").inner_text().splitlines()) == 10
    tab.click("Done")
    expect(tab.page.get_by_role("row", name="This browser")).to_contain_text(
        "Company's provider and a one-time"
    )
    assert not owner.is_signed_in
    assert "takes no password" in owner.sign_in().text
    assert "takes no password" in Visitor(server).join(invite(server, "owner", tenant.id)["link"]).text

    email = person_at(issuer, domain, "others")
    assert "no role" in through_provider(Visitor(server, email)).text
    more = typed | {"domains": [domain, f"more.{domain}"], "default_role": "read_only"}
    server.admin("PUT", f"/tenants/{tenant.id}/sign-in/provider", json=more).raise_for_status()
    tab.open(path)
    for size in (WIDE, PHONE):
        tab.page.set_viewport_size(size)
        assert tab.faults() == []


def test_operators_sign_in_through_a_provider_that_a_command_set_up(self_service, issuer, run, tmp_path):
    server, domain = self_service.server, f"a{uuid.uuid4().hex[:8]}.test"
    (secret_file := tmp_path / "client-secret").write_text(f"{CLIENT_SECRET}\n")
    options = (
        "--issuer",
        issuer.url,
        "--client-id",
        "saltgate",
        "--domain",
        domain,
        "--role",
        "finance=billing",
    )
    line = [
        "sign-in",
        "set-provider",
        *options,
        "--client-secret-file",
        str(secret_file),
        *server.store_options,
    ]
    with ThreadPoolExecutor(1) as thread:  # Playwright keeps an event loop running in this one
        shown = json.loads(thread.submit(run, line).result().stdout)
    assert shown["redirect_uri"] == f"{server.url}/console/sign-in/callback/operator"
    email = person_at(issuer, domain, "finance")
    assert through_provider(user := Visitor(server, email)).status == 200
    assert (user.get("/tenants/new").status, user.get("/users/invite").status) == (200, 403)
    assert f"A sign-in through {issuer.url}" in user.get("/audit", action="user.bind").text
    required = server.admin("PATCH", "/sign-in", json={"requires_provider": True}).json()
    assert [one["kind"] for one in required["warnings"]] == ["untested"]
    assert "Requires provider no to yes" in user.get("/audit", action="sign_in_rules").text
    assert "Role for finance billing" in user.get("/audit", action="sign_in_provider").text
    assert server.admin("GET", "/sign-in", params={"tenant_id": "x"}).status_code == 400
    server.admin("DELETE", "/sign-in/provider").raise_for_status()
    assert not user.is_signed_in
    events = server.admin("GET", "/audit", params={"action": "sign_in_provider"}).json()["data"]
    assert [one["action"] for one in events[:2]] == ["sign_in_provider.remove", "sign_in_provider.set"]


def test_required_codes_come_first_and_no_way_in_gets_round_them(self_service):
    server = self_service.server
    tenant = server.new_tenant()
    owner, user = new_user(server, "owner", tenant.id), new_user(server, "billing", tenant.id)
    assert "must set up" in owner.do(f"/tenants/{tenant.id}/users/sign-in/rules", requires_codes="True").text
    page = user.get("/export", dataset="usage", format="csv")
    assert "Set them up to go on" in page.text
    assert user.send("/account/password", page, current=PASSWORD).status == 403
    code = pyotp.TOTP(page.fields["app_secret"]).now()
    assert "not your password" in user.send("/account/codes/new", page, code=code, current="wrong").text
    app, recovery = enrol(user)

    def take_second_step(visitor, page, code):
        assert "Enter your one-time code" in page.text
        assert not visitor.is_signed_in
        assert visitor.send("/sign-in/code", page, code=code).status == 200
        assert visitor.is_signed_in

    other = Visitor(server, user.email)
    take_second_step(other, other.sign_in(), app.at(int(time.time()) + 30))
    user.send("/account/sessions/end-others", user.get("/account"))
    assert (user.is_signed_in, other.is_signed_in) == (True, False)
    link = users_command(server, "link", user.email, "--server-url", server.url)["link"]
    take_second_step(other, other.join(link), recovery[0])
    changed = other.submit("/account/password", current=PASSWORD, password=PASSWORD, again=PASSWORD)
    take_second_step(other, changed, recovery[1])
    other.do("/forgot-password", email=user.email)
    reset = link_in(self_service.mailbox.wait_for(user.email, "Reset"))
    other.join(reset)
    assert not other.is_signed_in
    take_second_step(other, other.sign_in(), recovery[4])
    assert "and a recovery code" in other.get("/account").text

    assert other.submit("/account/codes/remove", code=recovery[1]).status == 400
    assert "no longer work" in other.do("/account/codes/recovery", code=recovery[2]).text
    assert other.submit("/account/codes/remove", code=recovery[3]).status == 400
    _, owners_recovery = enrol(owner)
    owner.do(f"/users/{user.id}/reset-codes")
    assert "Set them up to go on" in other.sign_in().text
    enrol(other)
    users_command(server, "reset-codes", user.email)
    assert not other.is_signed_in
    other.sign_in()
    enrol(other)
    assert [server.admin("POST", f"/users/{user.id}/reset-codes").status_code for _ in range(2)] == [200, 409]
    assert "Set them up to go on" in owner.do("/account/codes/remove", code=owners_recovery[0]).text
