"""A model from its first member to its deletion, in Chromium, by keyboard."""

import shutil

from playwright.sync_api import expect

from harness.programs import wait_for
from tests.support.console import invite
from tests.support.server import MODEL, serve_upstream

NAME, KEY = "<b>big</b>/70b", "sk-upstream-0123456789"


def test_from_adding_a_model_to_deleting_it(tmp_path, upstream, tiny_model, new_tab):
    broken = shutil.copytree(tiny_model, tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"\x02\0\0\0\0\0\0\0{}")  # a valid file without tensors
    with serve_upstream(tmp_path, upstream, "--threads", 1) as server:
        tab = new_tab(server)

        def reload_until(text):
            wait_for(lambda: tab.page.reload() and text in tab.page.locator("main").inner_text(), 120)
            assert tab.faults() == []

        def served_by():
            response = tenant.chat(model=NAME)
            return tenant.records()[0]["member"] if response.is_success else response.status_code

        tab.join(invite(server)["link"])
        tab.follow("Models", "Add a model")
        for label, text in {"Name": NAME, "Base URL": upstream.url, "API key": KEY}.items():
            tab.type(label, text)
        tab.follow("Add model")
        reload_until("Ready")
        tenant, rented = server.new_tenant(models=[NAME, MODEL]), upstream.url.split("/")[2]
        assert served_by() == rented

        tab.follow("Add an engine")
        tab.type("Weights", str(tiny_model))
        tab.type("Settings", "max_num_seqs = 4\nquantization = none")
        tab.follow("Save")
        wait_for(lambda: served_by() == "engine", 120)
        tab.follow("Edit engine")
        tab.type("Weights", str(broken))
        tab.follow("Save")
        reload_until("failed to load")
        assert served_by() == "engine"

        tab.follow("Drain engine")
        expect(tab.page.locator(".intro")).to_contain_text(f"new requests go to {rented}")
        tab.follow("Drain")
        assert served_by() == rented
        tab.follow("Resume engine", f"Remove {rented}", "Remove", "Drain", "Drain")
        assert served_by() == 503
        tab.follow("Resume")
        assert served_by() == "engine"

        tab.follow("Retire")
        tab.page.get_by_label("Retires").fill("2020-01-01T00:00")
        tab.choose("Successor", MODEL)
        tab.follow("Retire")
        tenant.chat(model=NAME).raise_for_status()
        assert tenant.records()[0]["model"] == MODEL
        tab.follow("Delete", "Delete")
        assert [row[0] for row in tab.rows("Models")] == [f"{MODEL} Ready Takes images Fixed"]
        assert served_by() == 404
        tab.follow("Health")
        expect(tab.page.get_by_role("region", name="Table: Alerts")).to_contain_text("Model load failed")
        assert "Traceback" not in server.output
