import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from click.testing import CliRunner
from playwright.sync_api import expect

from saltgate.admin_ui.site import VIEWS
from saltgate.gateway.cli import saltgate
from saltgate.gateway.config import DEFAULT_MODEL
from tests.support.books import rows_of
from tests.support.browser import PHONE, WIDE
from tests.support.console import crawl, invite, kind_of, new_user
from tests.support.server import RATES, Server
from tests.support.sign_ups import waiting_applicant
from tests.support.sweeps import IS_THOROUGH
from tests.support.things import FAR_OFF, alert_rule_of, contract_of

LOOKS = {"light": WIDE, "dark": PHONE}
# They are no pages, or no link in the demo leads to them.
UNLINKED = {
    *(
        "/export",
        "/usage/export",
        "/accounting/export",
        "/invoices/{}/pdf",
        "/credit-notes/{}/pdf",
        "/playground/turns/{}",
        "/join/{token}",
        "/sign-up",
        "/sign-up/{token}",
        "/sign-in",
        "/forgot-password",
        "/reset/{token}",
    ),
    *("/sign-in/code", "/sign-in/provider", "/sign-in/callback/{place}"),
    "/tenants/{}/top-up",
    "/tenants/{}/end-users/erase",
    *(
        f"/tenants/{{}}/{end}"
        for end in ("auto-top-up", "auto-top-up/off", "auto-top-up/stop", "card", "card/remove")
    ),
    "/tenants/{}/transcripts/retention",
}


@pytest.fixture(scope="module")
def demo(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("demo")
    real = {"SALTGATE_DATA_DIR": str(folder / "real"), "SALTGATE_DATABASE_URL": f"sqlite:///{folder}/real.db"}
    result = CliRunner().invoke(saltgate, ["demo", "--data-dir", str(folder / "data")], env=real)
    assert f"saltgate serve --data-dir {folder / 'data'}" in result.output
    assert [path.name for path in folder.iterdir()] == ["data"]
    with Server(
        folder, "--model", tiny_model, "--served-model-name", DEFAULT_MODEL, "--threads", 1
    ) as server:
        yield server
        assert "Traceback" not in server.output


def test_it_has_90_days_that_reconcile_and_are_marked(demo, run):
    days = demo.admin("GET", "/usage").json()["data"]
    first = datetime.fromisoformat(days[-1]["start"])
    assert timedelta(days=89) <= datetime.now(UTC) - first < timedelta(days=90, hours=1)
    assert all(any(row["tokens"][name] for row in days) for name in days[0]["tokens"])
    invoices = demo.admin("GET", "/invoices").json()["data"]
    assert {one["note"][:9] for one in invoices} == {"Synthetic"}
    assert {one["number"][:5] for one in invoices if one["waits_for"] != "charges"} == {"DEMO-"}
    assert {one["name"][:5] for one in demo.admin("GET", "/tenants").json()["data"]} == {"Demo "}
    assert "Differences: 0" in run(["reconcile", *demo.store_options]).output


def test_it_leaves_other_data_alone_and_never_reaches_stripe(demo, run):
    assert "is not empty" in run(["demo", *demo.store_options]).stderr
    stripe = "--stripe-url", "http://127.0.0.1:9", "--upstream", "m=http://127.0.0.1:9"
    served = run(["serve", "--port", "0", *stripe, *demo.store_options], SALTGATE_STRIPE_KEY="sk_test_1")
    assert "serve it without Stripe" in served.stderr


@pytest.fixture
def pages(demo, upstream):
    """One page of each kind, by its path. What the demo lacks for that is added."""
    owner, tenant = new_user(demo), demo.admin("GET", "/tenants").json()["data"][-1]["id"]
    unpaid = demo.admin("GET", "/invoices?status=overdue").json()["data"][0]["id"]
    draft = demo.create("/invoices", tenant_id=tenant)["id"]
    starts = "/", f"/playground?tenant_id={tenant}", f"/invoices/{unpaid}/pay", f"/invoices/{draft}/discard"
    [note, *_] = demo.admin("GET", "/credit-notes").json()["data"]
    [payment, *_] = demo.admin("GET", "/payments").json()["data"]
    gift = demo.create(
        f"/tenants/{tenant}/promotions", amount="1", reference="a", expires_at="2999-01-01T00:00:00Z"
    )
    reversible = {"credit-notes": note, "payments": payment, "promotions": gift}
    starts += tuple(f"/{kind}/{one['id']}/reverse" for kind, one in reversible.items())
    demo.admin("POST", f"/tenants/{tenant}/end-user-budgets", json={"end_user": "ann", "monthly_budget": "5"})
    starts += (f"/tenants/{tenant}/budgets",)
    contract = contract_of(demo, tenant)
    alert_rule_of(demo, tenant)
    starts += f"/tenants/{tenant}/alerts/new-mail", f"/tenants/{tenant}/alerts"
    ending = {"tenant_id": tenant, "effective_from": "2998-01-01T00:00:00Z"}
    price = demo.create("/prices", model=DEFAULT_MODEL, per_million=RATES, **ending)["id"]
    discount = demo.create("/discounts", percent="5", **ending)["id"]
    for path in (f"/prices/{price}/end", f"/discounts/{discount}/end"):
        demo.admin("POST", path, json={"at": FAR_OFF}).raise_for_status()
    starts += f"/prices/{price}/cancel-end", f"/prices/discounts/{discount}/cancel-end"
    starts += f"/commitments/{contract['commitment_id']}/cancel", f"/tenants/{tenant}/contract"
    starts += (f"/keys/{demo.create(f'/tenants/{tenant}/keys')['id']}/restore",)
    waiting_applicant(demo)
    starts += "/account/codes/recovery", "/account/codes/remove", f"/users/{owner.id}/reset-codes"
    provider = {"issuer": "https://id.test", "client_id": "a", "client_secret": "b", "domains": ["a.test"]}
    for place in ("", f"/tenants/{tenant}"):
        body = provider | {"roles": {"admins": "owner"}}
        demo.admin("PUT", f"{place}/sign-in/provider", json=body).raise_for_status()
    starts += tuple(f"/tenants/{tenant}/users/sign-in/{end}" for end in ("prove", "confirm", "remove"))
    members = [{"name": name, "url": upstream.url, "model": "remote/name", "api_key": "k"} for name in "ab"]
    model = demo.create("/models", name="pooled", upstreams=members)["id"]
    return crawl(
        owner,
        *starts,
        f"/invoices/{draft}/finalize",
        f"/invoices/{draft}/purchase-order",
        f"/tenants/{tenant}/resume",
        f"/invoices/{unpaid}/void",
        f"/invoices/{unpaid}/credit",
        f"/models/{model}",
    )


def test_every_page_passes_axe_in_both_themes_and_sizes(demo, pages, new_tab):
    expected = {kind_of(view.path) for view in VIEWS if "GET" in view.methods} - UNLINKED
    assert set(map(kind_of, pages)) == expected
    assert all("are synthetic" in page.text for page in pages.values())

    tab, faults = new_tab(demo), {}
    tab.open("/sign-in")
    assert tab.faults() == []
    tab.join(invite(demo)["link"])
    for turn, path in enumerate(sorted(pages, key=kind_of)):
        assert tab.open(path).status == 200
        for theme, size in LOOKS.items():
            tab.page.emulate_media(color_scheme=theme)
            tab.page.set_viewport_size(size)
            tab.page.wait_for_function(
                "() => [...document.querySelectorAll('.plot')].every(one => one.scrollWidth <= innerWidth)"
            )
            # Pages are made of the same parts, so CI has axe look at each in one theme, in turn.
            has_axe = IS_THOROUGH or theme == list(LOOKS)[turn % 2]
            faults[path, theme] = tab.faults() if has_axe else tab.layout_faults()
        tab.page.set_viewport_size(WIDE)
    assert {where: found for where, found in faults.items() if found} == {}


def test_figures_cover_what_their_labels_say_and_lead_to_their_rows(demo, new_tab):
    tab = new_tab(demo)
    page = tab.page
    tab.join(invite(demo)["link"])

    revenue = page.locator(".stat", has_text="Revenue").locator("data")
    in_each_currency = revenue.evaluate_all("all => all.map(one => one.value)")
    top = tab.rows("The largest")
    assert len(in_each_currency) == 2
    assert sum(Decimal(row[-1]) for row in top) == sum(map(Decimal, in_each_currency))
    tab.follow(top[0][0])
    assert tab.figure("Cost") == top[0][-1]
    tenant_id = page.get_by_label("Tenant", exact=True).input_value()

    model, requests, *_, cost = tab.rows("Usage")[0]
    page.get_by_label("Model", exact=True).select_option(model)
    page.get_by_label("Compare with").select_option("previous")
    tab.follow("Apply")
    assert (tab.figure("Cost"), tab.figure("Requests")) == (cost, requests)
    expect(page.locator(".lead")).to_contain_text("to now, compared with")
    table = rows_of(tab.download("This table as CSV")[1], "csv")
    shown = [[row[0], *row[-2:]] for row in tab.rows("Usage")]
    assert [[row["model"], row["cost"], row["previous_cost"]] for row in table] == shown
    tab.press("Export")
    each = rows_of(tab.download("CSV")[1], "csv")
    assert (len(each), sum(Decimal(row["cost"]) for row in each)) == (int(requests), Decimal(cost))

    first = (datetime.now(UTC) - timedelta(days=65)).replace(day=25)
    tab.open(f"/usage?from={first:%Y-%m-%d}&bucket=month")
    months = page.locator(".chart").first.locator("tbody th").all_text_contents()
    assert re.fullmatch(f"25\N{EN DASH}\\d\\d {first:%B %Y}", months[0])
    assert months[-1].endswith(", so far")

    tab.open(f"/tenants/{tenant_id}/cache?range=30d")
    since = page.locator(".stat dt", has_text="Unread writes since").locator("time").get_attribute("datetime")
    assert datetime.now(UTC) - datetime.fromisoformat(since) < timedelta(days=8)
    reason, count = tab.rows("Misses by reason")[-1]
    tab.follow(reason)
    assert len(tab.rows("Requests")) == min(int(count), 50)
    tab.press("Export")
    assert len(rows_of(tab.download("CSV")[1], "csv")) == int(count)


def test_after_back_the_filters_are_those_of_the_figures(demo, new_tab):
    tab, tenants = new_tab(demo), demo.admin("GET", "/tenants").json()["data"]
    page, (first, second) = tab.page, (one["id"] for one in tenants[:2])
    tab.join(invite(demo)["link"])
    chosen = page.get_by_label("Tenant", exact=True)
    for path in ("/usage", "/requests", "/invoices"):
        tab.open(f"{path}?tenant_id={first}")
        chosen.select_option(second)
        with page.expect_navigation():
            page.get_by_role("button", name="Apply").click()
        page.go_back()
        assert (first in page.url, chosen.input_value()) == (True, first)

    chosen.select_option(second)  # Playwright turns the back-forward cache off, so this is its event
    page.evaluate("dispatchEvent(new PageTransitionEvent('pageshow', {persisted: true}))")
    assert chosen.input_value() == first

    key_id = demo.admin("GET", f"/tenants/{first}/keys").json()["data"][0]["id"]
    tab.open(f"/usage?tenant_id={second}&key_id={key_id}&range=7d")
    assert page.url.endswith(f"/usage?tenant_id={second}&range=7d")
