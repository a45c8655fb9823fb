"""An embedding model, a reranker and a model that takes images, in Chromium."""

from PIL import Image
from playwright.sync_api import expect

from harness.programs import wait_for
from tests.support.console import invite
from tests.support.encoders import embedding, reranking
from tests.support.server import MODEL, Server
from tests.support.upstream import like_vllm

SCRIPTS = {"vectors": embedding, "scores": reranking, MODEL: like_vllm}


def test_each_kind_is_shown_priced_and_tried(tmp_path, upstream, new_tab):
    upstream.script = upstream.probe_script = lambda call: SCRIPTS[call.body["model"]](call)
    with Server(tmp_path, "--model", "none") as server:
        for name in SCRIPTS:
            member = {"url": upstream.url} | ({"takes_images": True} if name == MODEL else {})
            server.create("/models", name=name, upstreams=[member])
        wait_for(lambda: all(one["kind"] for one in server.admin("GET", "/models").json()["data"]))
        tenant, tab = server.new_tenant(), new_tab(server)
        page = tab.page
        tab.join(invite(server)["link"])
        tab.follow("Models")
        for badge in ("Embedding", "Reranking", "Takes images"):
            expect(page.get_by_text(badge, exact=True)).to_be_visible()

        tab.open("/prices/new?model=vectors")
        expect(page.get_by_label("Output")).to_have_count(0)
        tab.type("Input", "1000")
        tab.follow("Set price", "Confirm")
        expect(page.get_by_text("Price set.")).to_be_visible()

        tab.open(f"/playground?tenant_id={tenant.id}&model=vectors")
        tab.type("Texts", "salt\nsea")
        tab.press("Embed")
        expect(page.locator(".results")).to_contain_text("Vector of 32")
        expect(page.locator(".bill")).to_contain_text("0.007")
        assert tab.faults() == []

        tab.open(f"/playground?tenant_id={tenant.id}&model=scores")
        tab.type("Query", "Which?")
        tab.type("Documents", "a\nlonger")
        tab.press("Rerank")
        expect(page.locator(".results tbody tr").first).to_contain_text("longer")

        Image.new("RGB", (40, 30), "red").save(file := tmp_path / "red.png")
        tab.open(f"/playground?tenant_id={tenant.id}&model={MODEL}")
        page.get_by_label("Attach an image").set_input_files(file)
        tab.type("Most tokens", "2")
        tab.type("Message", "What is this?")
        page.keyboard.press("Enter")
        expect(page.locator(".bill")).to_contain_text("Cost")
        page.reload()
        expect(page.get_by_role("img", name="red.png")).to_be_visible()
        assert "data:image/png;base64," in str(upstream.calls[-1].body["messages"])
        assert tab.faults() == []

        tab.open("/connect?model=scores")
        expect(page.locator("main")).to_contain_text("/v1/rerank")
