import base64
import json
import re
import uuid

import pytest

from harness.programs import wait_for
from tests.support.console import PASSWORD, Page, Visitor, new_user
from tests.support.mail import link_in, running_mailbox
from tests.support.server import MODEL, RATES, Tenant, serve_upstream
from tests.support.sign_ups import image_file


def stranger(server):
    network = ".".join(map(str, uuid.uuid4().bytes[:3]))
    return Visitor(server, f"{uuid.uuid4().hex[:8]}@example.com", **{"x-forwarded-for": f"10.{network}"})


def path_in(mail):
    return link_in(mail).partition("/console")[2]


def price_list(server):
    return Page(server.http.get("/console/price-list"))


def test_a_stranger_gets_a_key_and_learns_of_no_other_account(self_service):
    server, mailbox = self_service.server, self_service.mailbox
    existing = server.new_tenant(name="Namesake")
    known, new = stranger(server), stranger(server)
    known.email = new_user(server, "owner", existing.id).email
    answers = [one.submit("/sign-up", email=one.email) for one in (known, new)]
    assert answers[0].html.replace(known.email, new.email) == answers[1].html
    mails = [mailbox.wait_for(one.email, "Confirm your address") for one in (known, new)]
    assert "has an account already" in known.get(path_in(mails[0])).text

    link = path_in(mails[1])
    assert [stranger(server).get(link).status for _ in range(2)] == [200, 200]  # as a mail scanner does
    for path, typed in (("/sign-up", {"email": new.email}), (link, {"name": "A", "password": PASSWORD})):
        assert new.http.post(path, data=typed | {"again": PASSWORD}).status_code == 403  # without the token
    assert new.submit(link, name="Namesake", password="short", again="short").status == 400
    opened = new.submit(link, name="Namesake", password=PASSWORD, again=PASSWORD)
    assert (opened.status, existing.id in opened.html, new.is_signed_in) == (200, False, True)
    secret = re.search(r"sk-sg-\w+", opened.html)[0]
    wait_for(lambda: Tenant("", "", secret, server).get("/account").status_code == 200)
    assert (new.get(link).status, secret in new.get("/").html) == (404, False)


def test_a_network_is_throttled_over_both_workers(self_service):
    visitor = stranger(self_service.server)
    pages = [visitor.submit("/sign-up", email=f"{n}.{visitor.email}") for n in range(11)]
    assert [page.status for page in pages] == [200] * 10 + [429]


def test_with_approval_the_operator_decides_by_console_api_and_command(tmp_path, upstream, run):
    options = "--public-url", "https://llm.example.com", "--sign-up", "approval"
    options += "--sign-up-domain", "@Example.com"
    with (
        running_mailbox() as mailbox,
        serve_upstream(tmp_path, upstream, "--smtp-url", mailbox.url, *options) as server,
    ):
        owner, ada = new_user(server), stranger(server)
        limits = {"allowed_models": [MODEL]}
        small, large = (server.create("/plans", name=name, limits=limits) for name in ("Small", "Large"))
        server.create("/plans", name="Secret deal")
        offer = {"trial_credit": "3", "plan_ids__0": small["id"], "plan_ids__1": large["id"]}
        assert "Small, Large" in owner.do("/sign-ups/settings", **offer).text
        assert json.loads(run("sign-ups set --trial-days 9").stdout) == {
            "currency": "USD",
            "plan_ids": [small["id"], large["id"]],
            "trial_credit": "3",
            "trial_days": 9,
        }
        server.create("/models", name="private-tune", upstreams=[{"url": upstream.url}])
        server.create("/prices", model="private-tune", per_million=RATES)
        shown = price_list(server).text
        words = MODEL, "Large", "$3", "private-tune", "Secret deal"
        assert [word in shown for word in words] == [True, True, True, False, False]

        assert "cannot sign up here" in ada.submit("/sign-up", email="ada@example.org").text
        ada.do("/sign-up", email=ada.email)
        link = path_in(mailbox.wait_for(ada.email, "Confirm"))
        ada.do(link, name="Ada <b>", plan_id=large["id"], purpose="A bot")
        assert path_in(mailbox.wait_for(owner.email, "waits for approval")) == "/sign-ups"
        assert "Ada <b>" in owner.get("/sign-ups").text
        [asked] = server.admin("GET", "/sign-ups?status=waiting").json()["data"]
        owner.do(f"/sign-ups/{asked['id']}/decline", reason="No bots.")
        mailbox.wait_for(ada.email, "declined")
        assert server.admin("POST", f"/sign-ups/{asked['id']}/decline").status_code == 409
        assert json.loads(run(f"sign-ups approve {ada.email}").stdout)["status"] == "approved"
        link = path_in(mailbox.wait_for(ada.email, "approved"))
        assert "$3.00 of free credit" in ada.do(link, password=PASSWORD, again=PASSWORD).text
        tenant = server.admin("GET", "/tenants").json()["data"][0]
        assert (tenant["name"], tenant["plan_id"], tenant["balance"]) == ("Ada <b>", large["id"], "3")
        assert json.loads(run("sign-ups list").stdout) == []
        assert "Traceback" not in server.output


@pytest.mark.parametrize(
    ("options", "problem"),
    [("--sign-up open", "needs --smtp-url"), ("--sign-up-domain a.com,b.com", "takes one domain")],
)
def test_settings_that_cannot_work_are_refused_at_start(run, options, problem):
    assert problem in run(f"serve --upstream m=http://127.0.0.1:9 {options}").stderr


@pytest.fixture
def branded(server):
    yield
    server.admin("PATCH", "/brand", json=dict.fromkeys(("name", "logo", "public_prices"))).raise_for_status()


def test_nothing_is_public_until_the_operator_says_so_and_then_only_list_prices(server, owner, branded):
    visitor, name = Visitor(server), "Nimbus <blink>"
    assert [visitor.get(path).status for path in ("/sign-up", "/price-list", "/logo.png")] == [404] * 3
    assert visitor.get("/sign-in").links.isdisjoint({"/sign-up", "/price-list"})
    tenant = server.new_tenant(name="Private", rates=RATES | {"input": "0.4321"})
    server.create("/prices", model="unserved", per_million=RATES)

    form = owner.get("/settings/brand")
    refused = owner.send("/settings/brand", form, files={"logo": b"<svg/>"}, name=name)
    assert (refused.status, "PNG, JPEG or WebP image" in refused.text) == (400, True)
    owner.send("/settings/brand", form, files={"logo": image_file()}, name=name, public_prices="True")
    wait_for(lambda: price_list(server).status == 200)
    listed = price_list(server)
    assert (MODEL in listed.text, "/sign-up" in listed.links) == (True, False)
    assert [word for word in ("0.4321", "Private", "unserved", "Starter") if word in listed.html] == []
    assert "set-cookie" not in listed.response.headers
    for page in (listed, visitor.get("/sign-in"), new_user(server, "read_only", tenant.id).get("/")):
        assert (name in page.text, "blink" in page.tags) == (True, False)
        logo = server.http.get(re.search(r'<img src="([^"]+)"', page.html)[1])
        assert (logo.headers["content-type"], logo.content[:4]) == ("image/png", b"\x89PNG")

    other = base64.b64encode(image_file((9, 9))).decode()
    version = server.admin("PATCH", "/brand", json={"logo": other}).json()["logo_version"]
    assert version not in listed.html
    owner.do("/settings/brand", remove="True")
    assert server.admin("GET", "/brand").json() == {"name": name, "logo_version": None, "public_prices": True}


def test_commands_set_the_brand_and_decline(run, tmp_path):
    (tmp_path / "logo.jpg").write_bytes(image_file(kind="JPEG"))
    brand = json.loads(run("brand set --name Nimbus --logo logo.jpg --public-prices false").stdout)
    assert (brand["name"], bool(brand["logo_version"]), brand["public_prices"]) == ("Nimbus", True, False)
    run("brand set --name '' --no-logo --public-prices with-sign-up")
    assert set(json.loads(run("brand show").stdout).values()) == {None}
    assert "There is no request" in run("sign-ups decline ada@example.com").stderr
