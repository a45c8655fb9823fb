"""Keys, users, sessions, the audit log and the step that confirms a change, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import PHONE
from tests.support.console import PASSWORD, invite, new_user, users_command
from tests.support.server import MODEL, RATES, Tenant

pytestmark = pytest.mark.parametrize("new_database_url", ["sqlite"], indirect=True, scope="session")


def joined(new_tab, server, tenant_id=None):
    tab, invited = new_tab(server), invite(server, tenant_id=tenant_id)
    tab.join(invited["link"])
    return tab, invited["user"]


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
    tab.click("Sign out")
    for path in ("?range=7d", f"{view}&path=x", view):
        page.context.clear_cookies()
        tab.open(path)
        sign_in(tab, user["email"])
        assert page.url == f"{server.url}/console{path}"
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
    tab.fill("Person", user["email"])
    tab.click("Apply")
    expect(page.get_by_text("No changes match")).to_be_visible()
    tab.open(view)
    rows.first.get_by_role("link", name="Price set").click()
    expect(page.get_by_label("Model", exact=True)).to_have_value(MODEL)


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
    key = server.admin("GET", keys).json()["data"][0]
    server.admin("POST", f"/keys/{key['id']}/restore")
    assert (chat().status, len(tenant.records()), tab.faults()) == (402, 1, [])


def test_an_only_owner_stays_and_only_the_outcome_that_was_shown_is_confirmed(server, new_tab):
    tenant = server.new_tenant(name="Owned")
    tab, user = joined(new_tab, server, tenant.id)
    page, alert = tab.page, tab.page.get_by_role("alert")
    tab.click("Users", f"Remove {user['email']}")
    refused(tab, "Remove user", 409, "is the only owner in the portal of Owned")
    tab.click("Cancel", f"Role {user['email']}")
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
    [event] = server.admin("GET", "/audit", params={"action": "user.update", "actor": user["email"]}).json()[
        "data"
    ]
    assert (event["target_name"], event["changes"]) == (user["email"], ["Role owner to read only"])


def test_an_older_tab_signs_out_and_another_site_does_not(server, new_tab):
    tab, user = joined(new_tab, server)
    older, account = tab.page.context.new_page(), f"{server.url}/console/account"
    older.goto(account)
    tab.click("Sign out")
    sign_in(tab, user["email"])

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
