import threading

from playwright.sync_api import expect

from harness.programs import wait_for
from tests.support.console import invite
from tests.support.server import serve_upstream
from tests.support.upstream import like_vllm


def test_a_stopped_turn_and_typed_text_outlast_apply_and_a_reload_but_not_the_session(
    tmp_path, upstream, new_tab
):
    with serve_upstream(tmp_path, upstream) as server:
        tenant, other, tab = server.new_tenant(), server.new_tenant(name="Other"), new_tab(server)
        page, playground = tab.page, f"/playground?tenant_id={tenant.id}"
        message, system = (page.get_by_label(label, exact=True) for label in ("Message", "System prompt"))
        tab.join(invite(server)["link"])
        tab.open(playground)
        release = threading.Event()
        upstream.script = lambda call: (one for one in like_vllm(call) if release.wait(60))
        tab.type("System prompt", "Be brief")
        tab.type("Message", "A secret")
        page.keyboard.press("Enter")
        wait_for(lambda: upstream.calls)
        tab.press("Stop")
        expect(page.locator(".bill")).to_contain_text("Cancelled", timeout=20_000)
        release.set()
        [record] = tenant.records()
        assert record["timings"]["first_token_ms"] is None

        tab.type("Message", "Half a thought")
        for leave in (lambda: tab.follow("Apply"), page.reload):
            leave()
            expect(page.locator(".turn.user")).to_have_text("A secret")
            expect(page.locator(".bill li", has_text="Cost").locator("data")).to_have_attribute(
                "value", record["cost"]
            )
            expect(message).to_have_value("Half a thought")
            expect(system).to_have_value("Be brief")

        message.press("Enter")
        expect(page.locator(".bill")).to_have_count(2)
        page.reload()
        expect(page.locator(".turn.assistant p").last).to_have_text("a" * 256)
        assert "A secret" not in str(upstream.calls[-1].body)

        tab.open(f"/playground?tenant_id={other.id}")
        expect(system).to_have_value("Be brief")
        expect(page.locator(".turn")).to_have_count(0)

        tab.follow("Sign out")
        assert page.evaluate("Object.keys(sessionStorage)") == ["session"]
        tab.join(invite(server)["link"])
        tab.open(playground)
        expect(system).to_have_value("")
        expect(page.locator(".turn")).to_have_count(0)
