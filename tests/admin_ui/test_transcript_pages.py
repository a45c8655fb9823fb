from playwright.sync_api import expect

from harness.programs import wait_for
from tests.support.browser import PHONE
from tests.support.console import invite, new_user
from tests.support.server import serve_upstream
from tests.support.transcripts import opt_in, transcript_of

PROMPT = "<img src=x onerror=alert(1)>\n  " + "w" * 300


def test_a_tenant_opts_in_reads_a_transcript_and_opts_out(tmp_path, upstream, new_tab):
    with serve_upstream(tmp_path, upstream) as server:
        tenant, tab = server.new_tenant(), new_tab(server)
        page, invited = tab.page, invite(server, "owner", tenant.id)
        tab.join(invited["link"])
        tab.open("/requests")
        tab.follow("Transcripts", "Turn on")
        tab.type("Keep each for", "48")
        tab.follow("Save")
        expect(page.locator(".lead")).to_contain_text("kept for 48 hours")

        request_id = tenant.chat(messages=[{"role": "user", "content": PROMPT}], seed=7).json()["id"]
        wait_for(lambda: "Read the transcript" in tab.open(f"/requests/{request_id}").text())
        expect(page.locator(".card", has_text="Sampling")).to_contain_text("seed7")
        assert tab.faults() == []
        tab.follow("Read the transcript")
        page.set_viewport_size(PHONE)
        assert (page.locator(".passage pre").all_text_contents(), tab.faults()) == ([PROMPT, "aaaa"], [])

        tab.follow("Request", "Kept")
        expect(page.get_by_role("cell", name=f"user:{invited['user']['email']}")).to_have_count(1)
        assert tab.faults() == []
        tab.follow("Change")
        page.get_by_label("Keep each for").clear()
        tab.follow("Save")
        expect(page.locator(".lead")).to_contain_text("No prompt or reply is kept")
        assert server.admin("GET", f"/requests/{request_id}/transcript").status_code == 404


def test_who_may_opt_in_and_read(server, owner, tenant):
    reader = opt_in(tenant)
    transcript_of(reader, request_id := tenant.chat().json()["id"])
    assert owner.get(f"/tenants/{tenant.id}/transcripts/retention").status == 403
    stranger = new_user(server, tenant_id=server.new_tenant(rates=None).id)
    others = new_user(server, "billing"), new_user(server, "read_only", tenant.id)
    path = f"/requests/{request_id}/transcript"
    statuses = [user.send(path, user.get("/account")).status for user in (owner, stranger, *others)]
    assert (statuses, owner.get(path).status) == ([200, 404, 403, 403], 405)
    readings = others[1].get(f"/tenants/{tenant.id}/transcripts")
    assert (readings.text.count("The operator"), owner.email in readings.html) == (1, False)

    owner.do(f"/keys/{reader.key_id}/edit", transcript_access="False")
    assert reader.get(f"/account{path}").status_code == 403
