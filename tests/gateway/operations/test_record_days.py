from datetime import timedelta

from harness.programs import wait_for
from saltgate.billing.core.clock import system_clock
from saltgate.gateway.embedded import embedded_database_url
from saltgate.gateway.store import migrate
from tests.support.commands import answer, said
from tests.support.databases import with_books
from tests.support.server import code_of, serve_upstream


def test_the_command_and_the_server_prune_and_the_api_says_so(run, tmp_path, upstream):
    async def fill(books):
        caller, price = await books.caller(), await books.price()
        records = [
            books.record(caller, price, books.now - timedelta(days), output=10**6) for days in (40, 20, 0)
        ]
        await books.post(*records)
        return [record.id for record in records]

    migrate(url := embedded_database_url(tmp_path / "data"))
    ids = with_books(url, fill, system_clock())
    assert "0 is not in the range" in said(run("prune --older-than 0"), 2)
    assert answer(run("prune --older-than 30"))["records"] == 1
    assert answer(run("audit"))[0]["details"]["older_than_days"] == 30
    with serve_upstream(tmp_path, upstream, "--record-days", 10) as server:
        wait_for(lambda: len(server.admin("GET", "/requests").json()["data"]) == 1)
        horizon = server.admin("GET", "/requests").json()["pruned_before"]
        assert f"before {horizon} have been deleted" in server.admin("GET", f"/requests/{ids[1]}").text
        assert server.admin("GET", "/usage").json()["totals"]["cost"] == "15"
        assert code_of(server.admin("GET", "/exports/usage"))[0] == 400
        assert ids[2] in server.admin("GET", "/exports/usage", params={"from": horizon}).text
    assert "Records: 1, and 2 pruned. Differences: 0." in said(run("reconcile"))
