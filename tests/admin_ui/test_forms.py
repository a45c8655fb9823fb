"""What each form does, as the operator API then sees it."""

import uuid
from datetime import UTC, datetime, timedelta
from functools import partial
from zoneinfo import ZoneInfo

import pytest

from harness.programs import wait_for
from saltgate.admin_ui.site import VIEWS
from tests.support.console import invite, new_user
from tests.support.server import MODEL, RATES, code_of
from tests.support.stripe_server import signed
from tests.support.sweeps import IS_THOROUGH, databases_in_turn
from tests.support.things import filled, new_invoice, path_to, stored_model, things_of

NEXT_YEAR = f"{datetime.now(UTC) + timedelta(days=365):%Y-%m-%d}T12:00"
RATE_FIELDS = {"per_million__input": "1", "per_million__output": "2", "per_million__cache_read": "0.1"}


@pytest.fixture
def api(server):
    return lambda path, **params: server.admin("GET", path, params=params).json()


@databases_in_turn
@pytest.mark.parametrize(
    ("path", "typed", "field", "message"),
    [
        ("/tenants/new", {"name": " ", "address": "1 Quay\r\nPort"}, "name", "This is required"),
        ("/tenants/new", {"name": "x" * 201}, "name", "at most 200 characters"),
        ("/tenants/new", {"name": "A", "credit_limit": "1,5"}, "credit_limit", "with a point"),
        ("/tenants/new", {"name": "A", "currency": "euro"}, "currency", "“Currency” must be an ISO 4217"),
        (
            "/tenants/new",
            {"name": "A", "billing": "prepaid", "credit_limit": "5"},
            "credit_limit",
            "no “Credit limit”",
        ),
        (
            "/tenants/{tenant_id}/limits",
            {"limits.requests_per_minute": "0"},
            "limits.requests_per_minute",
            "at least 1",
        ),
        (
            "/tenants/{tenant_id}/limits",
            {"limits.tokens_per_minute": "1.000"},
            "limits.tokens_per_minute",
            "whole number",
        ),
        (
            "/tenants/{tenant_id}/keys/new",
            {"name": "k", "expires_at": "2001-01-01T00:00"},
            "expires_at",
            "in the past",
        ),
        ("/tenants/{tenant_id}/limits", {"limits.allowed_models": "tiny"}, "limits.allowed_models", MODEL),
        ("/tenants/{tenant_id}/credit", {"amount": "-5"}, "amount", "not negative"),
        (
            "/tenants/{tenant_id}/users/invite",
            {"email": "nobody", "role": "billing"},
            "email",
            "one email address",
        ),
        ("/plans/new", {"name": "P", "monthly_fee": "0.001"}, "monthly_fee", "USD has 2 decimals"),
        ("/prices/new", {**RATE_FIELDS, "other_ttl": "1d", "other_rate": "3"}, "other_ttl", "s, m or h"),
        ("/prices/new", {**RATE_FIELDS, "implicit_ttl": "2h"}, "implicit_ttl", "2h"),
        ("/settings/edit", {"timezone": "Mars/Base", "note": "Pay"}, "timezone", "IANA name"),
        ("/settings/edit", {"budget_alert_percents": "50, 120"}, "budget_alert_percents", "at most 100"),
    ],
)
def test_a_mistake_keeps_what_was_typed_and_is_named_at_its_field(
    owner, tenant, api, path, typed, field, message
):
    before = api("/audit")
    page = owner.submit(filled(path, {"tenant_id": tenant.id}), **typed)
    assert (page.status, api("/audit")) == (400, before)
    assert {name: page.fields[name.replace("__", ".")] for name in typed} == typed
    assert message in page.html.partition(f'id="field-{field}-error">')[2].partition("</p>")[0]


@pytest.fixture
def model(server, upstream):
    with stored_model(server, upstream) as ids:
        yield ids


def test_no_form_or_filter_fails_on_nonsense(server, owner, tenant, model):
    ids = things_of(server, tenant) | model | {"user_id": invite(server, "billing", tenant.id)["user"]["id"]}
    filters = (
        "range",
        "cursor",
        "status",
        "from",
        "through",
        "timezone",
        "bucket",
        "id",
        "like",
        "to",
        "key_id",
        "miss",
        "model",
        "format",
        "tenant_id",
    )
    texts = "", "\0", "9" * 30, "9999-12-31T23:59", "\U0001f9c2\u202e"
    if server.store_options[-1].startswith("sqlite") and not IS_THOROUGH:
        # PostgreSQL is stricter about text, but SQLite has limits of its own for numbers and times.
        texts, filters = texts[2:4], ("from", "through", "to")
    for view in (
        view for view in VIEWS if "GET" in view.methods and view.audience and "pdf" not in view.path
    ):
        page = owner.get(path := path_to(view, ids))
        names = (
            page.fields.keys() - {"csrf"} if view.path not in ("/settings/edit", "/account/password") else ()
        )
        for text in texts if names else ():
            assert owner.send(path, page, **dict.fromkeys(names, text)).status < 500, (path, text)
        for name in filters if "{" not in view.path and not names else ():
            assert owner.get(path, **{name: "0001-01-01"}).status < 500, (path, name)
        if "{" not in view.path and not names:  # names of our own arguments, and one of Jinja's
            address = f"{path}?path=x&self=x&label=x&_loop_vars=x"
            assert owner.get(address).status < 500, address


def test_a_tenant_its_limits_keys_and_money(server, owner, api):
    name = uuid.uuid4().hex
    owner.do("/plans/new", name=name, monthly_fee="49", limits__cache_tokens="4,096")
    plan = api("/plans")["data"][0]
    owner.do("/tenants/new", name=name, plan_id=plan["id"], address="1 Quay\r\nPort", credit_limit="5")
    path = f"/tenants/{api('/tenants')['data'][0]['id']}"
    assert "4096" in owner.get(f"{path}/cache").figures
    assert name in owner.get("/tenants", q=name.upper()[3:12]).text
    owner.do(f"{path}/edit", credit_limit="", tax_id="GB1")
    assert api("/audit")["data"][0]["details"] == {"credit_limit": None, "tax_id": "GB1"}
    owner.do(f"{path}/limits", limits__tokens_per_minute="1 000", limits__allowed_models=f"{MODEL}, ")
    owner.do(f"/plans/{plan['id']}/edit", archived="True")
    form = owner.submit(f"{path}/credit", amount="12.50")
    for _ in range(2):
        owner.send(f"{path}/credit", form)
    owner.do(f"{path}/promotion", amount="1", expires_at=NEXT_YEAR)
    tenant = api(path)
    assert (tenant["address"], tenant["balance"], api(f"/plans/{plan['id']}")["archived"]) == (
        "1 Quay\nPort",
        "13.5",
        True,
    )
    assert (tenant["limits"]["tokens_per_minute"], tenant["limits"]["allowed_models"]) == (
        1000,
        [MODEL],
    )

    owner.do(f"{path}/keys/new", name="k", expires_at=NEXT_YEAR, limits__monthly_budget="3")
    [key] = api(f"{path}/keys")["data"]
    owner.do(f"/keys/{key['id']}/edit", name="renamed")
    shown = owner.do(f"/keys/{key['id']}/rotate", overlap_seconds="0")
    [key] = api(f"{path}/keys")["data"]
    assert (key["name"], key["expires_at"], key["limits"]["monthly_budget"]) == (
        "renamed",
        f"{NEXT_YEAR}:00Z",
        "3",
    )
    assert key["hint"] in shown.text


def test_suspension_stops_the_playground_too_and_a_purge_ends_leases(owner, tenant, api):
    path, body = (
        f"/tenants/{tenant.id}",
        {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    )
    suspended = owner.do(f"{path}/suspend")
    chat = partial(
        owner.http.post, f"{path}/chat", json=body, headers={"x-csrf-token": suspended.fields["csrf"]}
    )
    assert code_of(tenant.chat()) == code_of(chat()) == (403, "tenant_suspended")
    wait_for(lambda: owner.get("/refusals", tenant_id=tenant.id).text.count("Tenant suspended") == 2)
    owner.send(f"{path}/resume", suspended)
    assert chat().status_code == 200
    tenant.chat(messages=[{"role": "user", "content": "Hi " * 20}], prompt_cache_options={"ttl": "5m"})
    assert "No live leases" not in owner.get(f"{path}/cache").text
    assert str(api(f"{path}/cache")["data"][0]["leased_tokens"]) in owner.get("/cache").figures
    assert "No live leases" in owner.do(f"{path}/cache/purge").text
    playground, _ = api(f"{path}/keys")["data"]
    assert "has no secret" in owner.submit(f"/keys/{playground['id']}/rotate").text


def test_a_price_is_scheduled_from_another_and_withdrawn(owner, tenant, api):
    [current] = api("/prices", tenant_id=tenant.id)["data"]
    page = owner.do(
        f"/prices/new?like={current['id']}",
        other_ttl="90s",
        other_rate="1.1",
        effective_from=NEXT_YEAR,
    )
    new = api("/prices", tenant_id=tenant.id)["data"][0]
    assert new["per_million"] == current["per_million"] | {
        "cache_write": RATES["cache_write"] | {"90s": "1.1"}
    }
    assert (new["effective_from"], new["implicit_ttl"], new["min_cache_tokens"]) == (
        f"{NEXT_YEAR}:00Z",
        None,
        16,
    )
    assert f"/prices/{new['id']}/withdraw" in page.links
    owner.do(f"/prices/{new['id']}/withdraw")
    assert "Withdrawn" in owner.get("/prices/history", tenant_id=tenant.id).text
    assert owner.submit(f"/prices/{current['id']}/withdraw").status == 409


def test_an_import_is_shown_first_and_its_file_kept(owner, api):
    model, path = uuid.uuid4().hex, "/prices/import"
    file = {
        "file": ("prices.csv", f"model;input;output;cache_read\r\n{model};1,250;5;1\r\n".encode("utf-16"))
    }
    in_doubt = owner.send(path, owner.get(path), files=file, save="")
    assert (in_doubt.status, "Row 2, input" in in_doubt.text) == (400, True)
    checked = owner.send(path, in_doubt, files={"file": ("", b"")}, decimal="comma")
    assert ("1.25" in checked.figures, api("/prices", model=model)["data"]) == (True, [])
    assert "Prices imported: 1" in owner.send(path, checked, save="").text
    assert api("/prices", model=model)["data"][0]["per_million"]["input"] == "1.25"
    assert "Choose a file" in owner.submit(path).text


def test_invoices_are_paid_credited_voided_and_discarded(server, owner, tenant, api):
    paid, void, draft = (
        f"/invoices/{new_invoice(server, tenant, finalized)}" for finalized in (True, True, False)
    )
    assert "Partly settled" in owner.do(f"{paid}/pay", amount="0.01").text
    assert "is left to credit" in owner.submit(f"{paid}/credit", reason="Late", amount="1000").text
    credited = owner.do(f"{paid}/credit", reason="Late", amount="0.02")
    assert api(paid)["amount_remaining"] in credited.figures
    [note] = [link for link in credited.links if "credit-notes" in link and link.endswith("/pdf")]
    assert owner.http.get(note).content.startswith(b"%PDF")
    assert "has credit notes" in owner.get(f"{paid}/void").text
    owner.do(f"{paid}/pay")
    owner.do(f"{void}/void")
    owner.do(f"{draft}/discard")
    assert [one["status"] for one in api("/invoices", tenant_id=tenant.id)["data"]] == ["void", "paid"]


def test_the_explorers_url_means_what_the_apis_does(owner, tenant, api):
    tenant.chat(messages=[{"role": "user", "content": "Hi " * 20}], prompt_cache_options={"ttl": "1h"})
    zone = "Pacific/Kiritimati"
    today = datetime.fromisoformat(tenant.records()[0]["created_at"]).astimezone(ZoneInfo(zone)).date()
    shared = {"tenant_id": tenant.id, "timezone": zone, "group_by": "class", "from": today}
    page, rows = owner.get("/usage", **shared, through=today), api("/usage", **shared)["data"]
    assert [(row["class"], row.get("ttl")) for row in rows][-1] == ("cache_write", "1h")
    assert {row["cost"] for row in rows} <= set(page.figures)
    assert (
        "No usage"
        in owner.get("/usage", **shared | {"from": today - timedelta(1)}, through=today - timedelta(1)).text
    )
    backwards = owner.get("/usage", **shared, through="2020-01-01")
    assert (backwards.status, "Expected a date up to 2020-01-01" in backwards.text) == (400, True)


def test_times_are_typed_in_the_billing_zone_and_a_portal_tops_up(server_with_stripe):
    server, account, _ = server_with_stripe
    tenant = server.new_tenant(billing="prepaid")
    new_user(server, "billing").do(
        "/settings/edit", timezone="Asia/Kolkata", seller__name="Seller", invoice_prefix=""
    )
    settings = server.admin("GET", "/billing").json()
    assert (settings["seller"]["name"], settings["invoice_prefix"], settings["days_to_pay"]) == (
        "Seller",
        "",
        30,
    )
    user = new_user(server, "owner", tenant.id)
    user.do(f"/keys/{tenant.key_id}/edit", expires_at=NEXT_YEAR)
    assert tenant.get("/account/keys").json()["data"][0]["expires_at"].endswith("T06:30:00Z")

    assert f"/tenants/{tenant.id}/top-up" in user.get(f"/tenants/{tenant.id}/balance").links
    page = user.do(f"/tenants/{tenant.id}/top-up", amount="25")
    [session] = account.all("checkout.session")
    assert f'href="{session["url"]}">Pay' in page.html
    account.check_out(session)
    for body, signature in map(signed, account.events):
        server.http.post("/webhooks/stripe", content=body, headers={"stripe-signature": signature})
    wait_for(lambda: "25" in user.get(f"/tenants/{tenant.id}/balance").figures)


def test_a_form_left_open_undoes_no_other_change_and_outlasts_its_session(server, tenant, api):
    user, path = new_user(server, "billing"), f"/tenants/{tenant.id}"
    form = user.get(f"{path}/edit")
    server.admin("PATCH", path, json={"tax_percent": "20"})
    user.send("/sign-out", form)
    assert "sign in in a new tab" in user.send(f"{path}/edit", form, tax_id="GB1").text
    user.sign_in()
    again = user.send(f"{path}/edit", form, tax_id="GB1")
    assert (again.status, again.fields["tax_id"], api(path)["tax_id"]) == (403, "GB1", None)
    user.send(f"{path}/edit", again)
    assert (api(path)["tax_id"], api(path)["tax_percent"]) == ("GB1", "20")
    assert "limits.requests_per_minute" not in user.get("/plans/new").fields


def test_a_price_that_ends_a_lifetime_is_saved_only_after_a_warning(owner, tenant, api):
    path = f"/prices/new?tenant_id={tenant.id}"
    warned = owner.submit(path, per_million__cache_write__1h="")
    assert (
        "ends the sale of cache writes for 1h" in warned.text,
        len(api("/prices", tenant_id=tenant.id)["data"]),
    ) == (True, 1)
    owner.send(path, warned)
    assert api("/prices", tenant_id=tenant.id)["data"][0]["per_million"]["cache_write"] == {"5m": "1.25"}
    file = {
        "file": ("prices.csv", f"model,tenant,input,output,cache_read\n{MODEL},{tenant.id},1,2,1\n".encode())
    }
    assert "ends the sale of cache writes for 5m" in owner.send("/prices/import", warned, files=file).text


def test_requests_are_found_by_time_and_by_any_apis_id(owner, tenant):
    tenant.chat()
    message_id = tenant.anthropic.messages.create(
        model=MODEL, max_tokens=1, messages=[{"role": "user", "content": "Hi"}]
    ).id
    later, earlier = tenant.records()
    links = owner.get("/requests", tenant_id=tenant.id, to=later["created_at"]).links
    assert [link for link in links if "req_" in link] == [f"/requests/{earlier['id']}"]
    assert later["id"] in owner.get("/requests", id=message_id).text
