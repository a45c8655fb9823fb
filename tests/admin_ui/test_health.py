"""What the console shows of requests while they run, and of the load that they make."""

from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from harness import programs
from harness.programs import wait_for
from tests.support.books import rows_of
from tests.support.console import Visitor, invite, new_user
from tests.support.server import MODEL, bearer, serve_tiny, serve_upstream

ENDLESS = {"n": 64, "max_tokens": 480, "ignore_eos": True}


def health_of(server):
    return server.admin("GET", "/health").raise_for_status().json()


def test_an_engine_with_one_slot_has_a_queue_that_the_page_follows(tmp_path, tiny_model, new_tab):
    with serve_tiny(tmp_path, tiny_model, "--max-num-seqs", 1) as server:
        tenant, tab = server.new_tenant(), new_tab(server)
        tab.join(invite(server)["link"])
        tenant.complete()
        answer = tenant.complete(prompt="word " * 80, service_tier="priority")
        timings = tenant.records()[0]["timings"]
        assert timings["prompt_ms"] == pytest.approx(
            timings["first_token_ms"] - timings["started_ms"], abs=0.01
        )
        tab.open(f"/requests/{answer.headers['x-request-id']}")
        for label, name in (("Waiting", "started_ms"), ("Reading the prompt", "prompt_ms")):
            fact = tab.page.locator(".facts > div", has=tab.page.get_by_text(label, exact=True))
            expect(fact.locator("data")).to_have_attribute("value", str(timings[name]))
        expect(tab.page.locator("main")).to_contain_text(
            "Priority, at 2 \N{MULTIPLICATION SIGN} the default tier's rates"
        )

        tab.open(f"/requests?tenant_id={tenant.id}&model={MODEL}&miss=not_cached&from=2020-01-01")
        tab.follow("Apply")
        tab.press("Export")
        [exported] = rows_of(tab.download("CSV")[1], "csv")
        assert [row[-1] for row in tab.rows("Requests")] == [exported["cost"]]
        assert tab.faults() == []
        cells = tab.page.locator("tbody td")
        cells.last.evaluate("cost => { cost.style = 'display: block; width: 3rem; overflow: hidden' }")
        cells.first.evaluate("cell => { cell.hidden = true }")
        assert {"clipped", "hidden"} <= {name for name, _ in tab.faults()}

        tab.follow("Health")
        assert (tab.figure("Running"), tab.figure("Waiting")) == ("0", "0")
        tab.reach(focused := tab.page.get_by_role("region", name="Table: Load"))
        with ExitStack() as requests:
            for _ in range(5):
                requests.enter_context(tenant.abandoning({"model": MODEL, "prompt": "Hi"} | ENDLESS))
            expect(tab.stat("Requests")).to_have_text("5", timeout=20_000)
            expect(tab.stat("Tokens a second")).not_to_have_text("0", timeout=20_000)
            expect(focused).to_be_focused()
            assert (
                tab.page.locator("[data-refreshes] :is([aria-live], [role=status], [role=alert])").count()
                == 0
            )
            [[model, running, capacity, waiting, _, _]] = tab.rows("Load")
            assert (model, capacity, int(running) <= 1, int(waiting) >= 4) == (MODEL, "1", True, True)
            tab.press("Pause updates")
            phases = [one["phase"] for one in tenant.get("/account/requests/running").json()["data"]]
            assert sorted(phases) == ["generating", *["waiting"] * 4]
        wait_for(lambda: health_of(server)["workers"][0]["requests"] == 0)
        assert tab.figure("Requests") == "5"
        tab.press("Resume updates")
        expect(tab.stat("Requests")).to_have_text("0", timeout=20_000)


@pytest.mark.usefixtures("postgres")
def test_several_workers_and_hosts_with_an_upstream_and_a_failing_database(
    tmp_path, upstream, redis_url, new_tab
):
    admin = {"env": {"SALTGATE_ADMIN_KEY": "given"}, "admin_key": "given"}
    (elsewhere := tmp_path / "elsewhere").mkdir()
    with ExitStack() as stack:
        postgres = stack.enter_context(programs.running_postgres(fsync="off"))
        stores = "--database-url", postgres.new_database(), "--redis-url", redis_url
        server = stack.enter_context(serve_upstream(tmp_path, upstream, *stores, "--workers", 2, **admin))
        tenant, stranger = server.new_tenant(), server.new_tenant()
        other = stack.enter_context(serve_upstream(elsewhere, upstream, *stores, **admin))
        wait_for(lambda: len(health_of(other)["workers"]) == 3)
        tab, portal, foreign = (
            new_tab(other),
            *(new_user(other, "owner", one.id) for one in (tenant, stranger)),
        )
        tab.join(invite(other)["link"])

        release = upstream.hold_replies()
        stack.callback(release.set)
        streams = [stack.enter_context(tenant.stream(max_tokens=3)) for _ in range(3)]
        ids = [one.headers["x-request-id"] for one in streams]
        path = f"/requests/{ids[0]}"

        def as_tenant(asker, path, **params):
            return other.http.get(f"/v1/account{path}", headers=bearer(asker.secret), params=params)

        found, own = other.admin("GET", path), as_tenant(tenant, path)
        assert [(one.status_code, one.json()["status"]) for one in (found, own)] == [(202, "running")] * 2
        assert found.json().keys() - own.json().keys() == {"member", "host", "worker_id"}
        first = as_tenant(tenant, "/requests/running", limit=2).json()
        rest = as_tenant(tenant, "/requests/running", cursor=first["next_cursor"]).json()
        assert [one["id"] for one in first["data"] + rest["data"]] == ids[::-1]
        assert as_tenant(stranger, path).status_code == foreign.get(path).status == 404
        assert as_tenant(stranger, "/requests/running").json()["data"] == []
        assert (path in portal.get("/running").links, path in foreign.get("/running").links) == (True, False)
        assert "Request Running" in (text := portal.get("/requests", id=ids[0]).text)
        assert "Member" not in text

        tab.open("/requests")
        tab.type("Request id", ids[0])
        tab.follow("Find")
        expect(tab.page.get_by_role("heading", level=1)).to_have_text("Request Running")
        assert tab.faults() == []
        tab.follow("Health")
        expect(tab.page.locator(".lead")).to_contain_text("Of the whole installation, with 3 workers")
        assert (tab.figure("Requests"), tab.rows("Load")[0][:2]) == ("3", [MODEL, "3"])

        frozen = server.children("spawn_main")[-1]
        frozen.suspend()
        try:
            partial = health_of(other)
        finally:
            frozen.resume()
        assert (partial["is_complete"], len(partial["workers"])) == (False, 2)

        postgres.stop()
        release.set()
        assert all("[DONE]" in one.read().decode() for one in streams)
        alert = tab.page.get_by_role("alert")
        expect(alert).to_contain_text("out of date. The database is out of reach", timeout=30_000)
        wait_for(lambda: not any(one["reaches_database"] for one in health_of(other)["workers"]))
        assert sum(one["spooled_records"] for one in health_of(other)["workers"]) == 3
        assert other.http.get("/admin/v1/health", headers=bearer(tenant.secret)).status_code == 401
        pages = [visitor.get("/health") for visitor in (portal, Visitor(other))]
        assert [page.status for page in pages] == [503, 503]
        assert pages[0].text == pages[1].text
        assert "GET /admin/v1/health" in pages[0].text
        assert MODEL not in pages[0].text

        postgres.start()
        expect(alert).to_be_hidden(timeout=30_000)
        wait_for(lambda: other.admin("GET", path).status_code == 200)
        tab.page.goto("about:blank")
        tab.errors[:] = [one for one in tab.errors if "503" not in one]
