"""The console in Chromium, behind an nginx that ends TLS and is set up as docs/isolation.md says."""

import re
import threading
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from playwright.sync_api import expect

from harness import programs
from tests.support.console import PASSWORD, Visitor, invite
from tests.support.server import serve_upstream
from tests.support.upstream import like_vllm

PROXY_ADDRESS = "127.0.0.2"


@pytest.fixture
def proxied(tmp_path, upstream, missing):
    """The server, and what a client knows of its proxy."""
    if not programs.nginx_program():
        missing("nginx", "micromamba install nginx, or brew install nginx")
    docs = (Path(__file__).parents[2] / "docs/isolation.md").read_text()
    location = re.search(r"```nginx\n(.*?)```", docs, re.DOTALL)[1]
    tls = programs.write_certificate(tmp_path)
    with serve_upstream(tmp_path, upstream, "--trusted-proxy", PROXY_ADDRESS) as server:
        rules = f"proxy_bind {PROXY_ADDRESS}; {location.replace('http://127.0.0.1:8000', server.url)}"
        with programs.running_nginx(rules, *tls) as url:
            trust = httpx.create_ssl_context()
            trust.load_verify_locations(tls[0])
            yield server, SimpleNamespace(url=url, trust=trust)
        assert "Traceback" not in server.output


def test_the_console_works_behind_an_https_proxy(proxied, upstream, new_tab):
    server, proxy = proxied
    tenant, tab = server.new_tenant(), new_tab(proxy, ignore_https_errors=True)
    page, invited = tab.page, invite(server, tenant_id=tenant.id)
    email = invited["user"]["email"]
    tab.join(invited["link"].replace(server.url, proxy.url))
    older = page.context.new_page()
    older.goto(page.url)
    tab.click("Sign out")
    tab.open("/usage?range=7d")
    tab.fill("Email", email)
    tab.fill("Password", PASSWORD)
    tab.click("Sign in")
    assert page.url == f"{proxy.url}/console/usage?range=7d"
    assert {(one["secure"], one["httpOnly"], one["sameSite"]) for one in page.context.cookies()} == {
        (True, True, "Lax")
    }

    tab.click("Connect")
    expect(page.locator("main")).to_contain_text(f"{proxy.url}/v1")
    tab.click("Users", "Invite")
    tab.fill("Email", "ben@example.com")
    page.locator("#form [name=csrf]").evaluate("input => input.value = 'wrong'")
    tab.click("Make a link")
    assert "403" in tab.errors.pop()
    tab.click("Make a link")
    assert page.inner_text("#secret").startswith(f"{proxy.url}/console/join/")

    has_been_seen = threading.Event()

    def held_after_the_first_token(call):
        yield next(events := like_vllm(call))
        has_been_seen.wait(30)
        yield from events

    upstream.script = held_after_the_first_token
    tab.click("Playground")
    tab.fill("Most tokens", "3")
    tab.fill("Message", "Hello")
    page.keyboard.press("Enter")
    expect(page.locator(".turn.assistant p").first).to_have_text("a", timeout=20_000)
    has_been_seen.set()
    expect(page.locator(".bill")).to_contain_text("Cost", timeout=20_000)
    expect(page.locator(".turn.assistant p").first).to_have_text("aaa")

    guesser = Visitor(proxy, email, "127.0.0.3", **{"x-forwarded-for": "192.0.2.1"})
    assert [guesser.sign_in("wrong").status for _ in range(6)] == [400] * 5 + [429]
    assert Visitor(proxy, email, "127.0.0.4", **{"x-forwarded-for": "192.0.2.1"}).sign_in().status == 200
    tab.open("/account")
    assert page.locator("tbody th small").all_inner_texts() == ["127.0.0.4", "127.0.0.1"]

    older.get_by_role("button", name="Sign out", exact=True).click()
    expect(older.get_by_role("status")).to_have_text("You are signed out.")
    assert older.url == f"{proxy.url}/console/sign-in"
