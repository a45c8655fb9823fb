"""Keys, users, sessions, the audit log and the step that confirms a change, in Chromium."""

import html
import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import PHONE
from tests.support.console import PASSWORD, invite, new_user, users_command
from tests.support.server import MODEL, RATES, Tenant
from tests.support.things import new_invoice, stored_model, things_of

pytestmark = pytest.mark.parametrize("new_database_url", ["sqlite"], indirect=True, scope="session")


def joined(new_tab, server, tenant_id=None):
    """A tab that is signed in as a new owner, and that owner."""
    tab, user = new_tab(server), new_user(server, tenant_id=tenant_id)
    scope = {"domain": "127.0.0.1", "path": "/console", "sameSite": "Lax"}
    tab.page.context.add_cookies(
        [{"name": name, "value": one} | scope for name, one in user.http.cookies.items()]
    )
    return tab, user


def sign_in(tab, email):
    tab.fill("Email", email)
    tab.fill("Password", PASSWORD)
    tab.click("Sign in")


def refused(tab, button, status, words):
    tab.click(button)
    expect(tab.page.get_by_role("alert")).to_contain_text(words)
    assert str(status) in tab.errors.pop()


def test_the_audit_log_says_what_a_price_was_and_filters_are_kept(server, new_tab):
    tenant = server.new_tenant(name="Audited")
    server.create("/prices", model=MODEL, tenant_id=tenant.id, per_million=RATES | {"input": "1.5"})
    (tab, user), view = joined(new_tab, server), f"/audit?action=price&tenant_id={tenant.id}&from=2020-01-01"
    page = tab.page
    for path in ("?range=7d", f"{view}&path=x"):
        to_sign_in = server.http.get(f"/console{path}").headers["location"]
        assert user.http.get(server.url + to_sign_in).headers["location"] == f"/console{path}"
    page.context.clear_cookies()
    tab.open(view)
    sign_in(tab, user.email)
    assert page.url == f"{server.url}/console{view}"
    rows = page.locator("tbody tr")
    expect(rows).to_have_count(2)
    for words in (
        "Price set",
        MODEL,
        "Input 1.00 to 1.50 USD per million tokens",
        "Audited",
        "The admin key",
    ):
        expect(rows.first).to_contain_text(words)
    expect(rows.first).not_to_contain_text("Output")
    listed = server.admin("GET", view).json()["data"]
    assert rows.first.locator("li").all_inner_texts() == listed[0]["changes"]
    assert tab.faults() == []
    page.set_viewport_size(PHONE)
    assert tab.faults() == []
    tab.fill("Through", "2020-12-31")
    tab.click("Apply")
    expect(page.get_by_text("No changes match")).to_be_visible()
    tab.open(view)
    rows.first.get_by_role("link", name="Price set").click()
    expect(page.get_by_label("Model", exact=True)).to_have_value(MODEL)


def test_each_event_is_named_and_leads_to_a_page_even_if_its_subject_is_gone(server, owner, tenant, upstream):
    typed_as_a_reference = things_of(server, tenant)["invoice_id"]
    server.admin("DELETE", f"/invoices/{new_invoice(server, tenant, False)}").raise_for_status()
    tenant.credit("5")
    users_command(server, "remove", email := invite(server, "billing", tenant.id)["user"]["email"])
    with stored_model(server, upstream, "audited"):
        rekeyed = [{"name": "first", "url": upstream.url, "model": "remote/name", "api_key": "sk-hidden"}]
        server.admin("PATCH", "/models/audited", json={"upstreams": rekeyed}).raise_for_status()
    shown = owner.get("/audit", tenant_id=tenant.id).html + owner.get("/audit", action="model").html
    text = " ".join(re.sub("<.*?>", " ", shown).split())
    for words in (
        f"User removed {email}",
        "Model deleted audited",
        "Keys changed for first",
        "Amount 5.00 USD",
    ):
        assert words in text
    assert set(re.findall(r"[a-z]+_[0-9a-f]{28}|sk-hidden", text)) <= {typed_as_a_reference}
    subjects = {
        html.unescape(one) for one in re.findall(r'<th scope="row">\s*<a href="/console(.*?)"', shown)
    }
    assert {f"/tenants/{tenant.id}/users", "/models", "/invoices"} <= subjects
    assert {link for link in subjects if owner.http.get(link).status_code != 200} == set()


def test_a_form_goes_back_to_the_list_as_it_was_filtered(server, tenant, new_tab):
    tab, _ = joined(new_tab, server)
    tab.open(listing := f"/tenants/{tenant.id}/keys?cursor=key_{'f' * 28}")
    tab.click("Edit test")
    tab.fill("Allowed models", ",")
    refused(tab, "Save", 400, "Expected values between the commas")
    assert tab.page.get_by_role("link", name="Cancel").get_attribute("href") == f"/console{listing}"
    tab.fill("Allowed models", "no model")
    tab.click("Save")
    assert tab.page.url.endswith(listing)
    expect(tab.page.get_by_role("status")).to_have_text("Saved the key test: Allowed models.")
    assert tenant.chat().status_code == 403
    tab.click("Edit test")
    expect(tab.page.get_by_label("Allowed models")).to_have_value("no model")
    tab.click("Save")
    expect(tab.page.get_by_role("status")).to_have_text("Nothing was changed.")


def test_secrets_last_their_overlap_and_the_playground_keeps_its_budget(server, tenant, new_tab):
    tab, _ = joined(new_tab, server, tenant.id)
    page, keys, secrets = tab.page, f"/tenants/{tenant.id}/keys", [tenant.secret]
    tab.open(keys)
    for _ in range(2):
        tab.click("Rotate test", "Make a new secret")
        secrets.append(page.locator("#secret").inner_text())
        tab.click("Done")
    assert re.findall(r"old secret …(\w+) works until", page.inner_text("main")) == [
        one[-4:] for one in secrets[:2]
    ]
    assert [Tenant(tenant.id, "", one, server).get("/models").status_code for one in secrets] == [200] * 3

    def chat():
        body = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        token = {"x-csrf-token": page.locator("[name=csrf]").first.input_value()}
        return page.request.post(f"{server.url}/console/tenants/{tenant.id}/chat", data=body, headers=token)

    cost = chat().json()["saltgate"]["cost"]
    page.reload()
    tab.click("Edit Playground")
    tab.fill("Total budget", cost)
    tab.click("Save", "Revoke Playground", "Revoke key")
    assert "restore it under API keys" in chat().json()["error"]["message"]
    tab.click("Restore Playground", "Restore key")
    assert (chat().status, len(tenant.records()), tab.faults()) == (402, 1, [])


def test_an_only_owner_stays_and_only_the_outcome_that_was_shown_is_confirmed(server, new_tab):
    tenant = server.new_tenant(name="Owned")
    tab, user = joined(new_tab, server, tenant.id)
    page, alert = tab.page, tab.page.get_by_role("alert")
    tab.open(f"/tenants/{tenant.id}/users")
    tab.click(f"Remove {user.email}")
    refused(tab, "Remove user", 409, "is the only owner in the portal of Owned")
    tab.click("Cancel", f"Role {user.email}")
    tab.choose("Role", "Billing")
    refused(tab, "Save", 409, "is the only owner")

    def invited(email):
        other = page.context.new_page()
        other.goto(f"{server.url}/console/tenants/{tenant.id}/users/invite")
        other.get_by_label("Email").fill(email)
        other.get_by_role("button", name="Make a link").click()
        whose = f"{email}, with the role Read-only in the portal of Owned."
        expect(other.locator("main")).to_contain_text(whose)
        other.goto(link := other.inner_text("#secret"))
        expect(other.locator("main")).to_contain_text(whose)
        other.close()
        return link

    def role():
        return users_command(server, "list", "--tenant", tenant.id)[-1]["role"]

    new_user(server, "owner", tenant.id)
    link = invited("ben@example.com")
    tab.click("Save")
    expect(alert).to_contain_text("made for ben@example.com.")
    expect(alert).to_be_focused()
    assert (role(), server.http.get(link).status_code, tab.faults()) == ("owner", 200, [])
    invited("cy@example.com")
    tab.follow("Confirm")
    expect(alert).to_contain_text(
        re.compile("differs from what you confirmed.*ben@example.com, cy@", re.DOTALL)
    )
    tab.choose("Role", "Read")
    tab.follow("Confirm")
    assert role() == "owner"
    tab.follow("Confirm")
    expect(page.get_by_role("status")).to_contain_text(
        "Read-only. The links for ben@example.com, cy@example.com"
    )
    assert (role(), server.http.get(link).status_code) == ("read_only", 404)
    [event] = server.admin("GET", "/audit", params={"action": "user.update", "actor": user.email}).json()[
        "data"
    ]
    assert (event["target_name"], event["changes"]) == (user.email, ["Role owner to read only"])


def test_an_older_tab_signs_out_and_another_site_does_not(server, new_tab):
    tab, user = joined(new_tab, server)
    older, account = tab.page.context.new_page(), f"{server.url}/console/account"
    older.goto(account)
    tab.open("/account")
    tab.click("Sign out")
    tab.open("/account")
    sign_in(tab, user.email)

    foreign = tab.page.context.new_page()
    for path in ("sign-out", "sign-in", "account/password"):
        foreign.goto("about:blank")
        foreign.set_content(
            f'<form method="post" action="{server.url}/console/{path}"><button>Go</button></form>'
        )
        with foreign.expect_navigation():
            foreign.click("button")
        assert tab.open("/account").url == account

    older.get_by_role("button", name="Sign out", exact=True).click()
    expect(older.get_by_role("status")).to_have_text("You are signed out.")
    assert "/sign-in" in tab.open("/account").url
