from datetime import UTC, datetime, timedelta

from tests.support.books import rows_of
from tests.support.commands import answer, said
from tests.support.server import MODEL


def test_routes_and_commands_agree_and_keep_to_the_tenant(server, tenant, run):
    second, stranger = tenant.with_new_key(), server.new_tenant()
    for one in (tenant, second, second, stranger):
        one.complete(prompt=[5, 6]).raise_for_status()
    today = datetime.now(UTC).date()
    span = {"from": str(today - timedelta(days=1)), "to": str(today + timedelta(days=2))}
    chosen = span | {"key_id": second.key_id, "model": MODEL}
    options = [
        f"--{name.removesuffix('_id')}={value}" for name, value in chosen.items()
    ] + server.store_options

    grouped = chosen | {"group_by": "key", "compare": True}
    summary = tenant.get("/account/usage/summary", **grouped).raise_for_status().json()
    (group,) = summary["data"]
    assert (group["key_id"], group["current"]["requests"], group["previous"]["cost"]) == (
        second.key_id,
        2,
        "0",
    )
    assert server.admin("GET", "/usage/summary", params=grouped).json()["data"] == [group]
    assert answer(run(["usage", "--group-by=key", "--compare", *options]))["data"] == [group]
    assert tenant.get("/account/usage", **chosen).json()["totals"] == summary["totals"]
    assert tenant.get("/account/usage", model="another").json()["data"] == []

    table = tenant.get("/account/usage/summary/export", **chosen, group_by="key").content
    assert [row["cost"] for row in rows_of(table, "csv")] == [summary["totals"]["cost"]]
    assert run(["usage", "--group-by=key", "--format=csv", *options]).stdout_bytes == table
    assert len(rows_of(run(["export", "usage", *options]).stdout_bytes, "csv")) == 2
    assert "'from' is required to compare" in said(run(["usage", "--compare", *server.store_options]), 1)

    misses = tenant.get("/account/cache/misses", **chosen).json()
    assert misses["data"] == [{"reason": "too_short", "requests": 2}]
    assert server.admin("GET", "/cache/misses", params=chosen | {"tenant_id": tenant.id}).json() == misses
    assert answer(run(["cache", "misses", tenant.id, *options])) == misses
    for path in ("/usage", "/usage/summary", "/usage/summary/export", "/cache/misses"):
        assert stranger.get(f"/account{path}", **chosen).status_code == 404
        assert tenant.get(f"/account{path}", model="\0").status_code == 400
