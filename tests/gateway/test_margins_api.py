import pytest

from tests.support.commands import answer, said
from tests.support.margins import DAY, serve_with_past_usage
from tests.support.server import MODEL, RATES

RANGE = "--from", DAY["from"], "--to", DAY["to"]


@pytest.fixture
def shop(tmp_path, upstream):
    with serve_with_past_usage(tmp_path, upstream) as server:
        yield server


def test_the_operator_api(shop):
    def margins(**query):
        return shop.admin("GET", "/margins", params=DAY | query).json()

    assert [(row["revenue"], row["cost"], row["margin"]) for row in margins()["data"]] == [("18", None, None)]
    since = {"model": MODEL, "effective_from": "2025-03-01T00:00:00Z"}
    cost = shop.create("/costs", per_million={"input": "0.5", "output": "2"}, **since)
    assert [rate["class"] for one in cost.pop("warnings") for rate in one["rates"]] == ["cache_read"] * 2
    assert shop.admin("GET", f"/costs/{cost['id']}").json() == cost
    assert shop.admin("GET", "/costs", params={"member": shop.member}).json()["data"] == [cost]
    assert margins(group_by="member")["data"] == [
        {"model": MODEL, "member": shop.member, "tokens": 10**7, "revenue": "18", "currency": "USD"}
        | {"cost": "8", "cost_currency": "USD", "idle_cost": "0", "idle_hours": "0"}
        | {"margin": "10", "margin_percent": "55.56"}
    ]
    tried = shop.admin("POST", "/margins/break-even", params=DAY, json={"model": MODEL, "per_hour": "2"})
    assert tried.json()["data"][0]["machines"][0]["against"][0]["break_even_tokens_per_hour"] == 2_500_000
    assert shop.admin("GET", "/margins/break-even").json()["data"] == []

    [warning] = shop.create("/prices", model=MODEL, per_million=RATES)["warnings"]
    assert "cache read sells for 0.1 and costs 0.5" in warning["message"]
    assert "warnings" not in shop.create("/prices", model=MODEL, per_million=RATES | {"cache_read": "1"})
    table = f"model,input,output,cache_read\n{MODEL},1,1,1\n"
    imported = shop.admin("POST", "/prices/import?dry_run=true", content=table).json()
    assert any("output sells for 1 and costs 2" in one["message"] for one in imported["warnings"])

    for query in ({"group_by": "key"}, {"exchange": "1.08"}, {"from": "2026-01-01"}, {"to": "soon"}):
        assert margins(**query)["error"]["param"] in query
    assert shop.admin("POST", f"/costs/{cost['id']}/end").json()["effective_until"]
    assert shop.admin("DELETE", f"/costs/{cost['id']}").json()["status"] == "withdrawn"
    assert margins()["totals"][0]["margin"] is None


def test_the_commands(shop, run):
    created = run(["costs", "create", MODEL, "--input", "2", "--output", "2", "--flex", "0.5"])
    assert "Warning: The list price" in created.stderr
    assert answer(created)["per_million"]["tier_multipliers"] == {"flex": "0.5"}
    priced = run(["prices", "create", MODEL, "--input", "4", "--output", "1", "--cache-read", "4"])
    assert "output sells for 1 and costs 2" in priced.stderr
    hourly = answer(run(["costs", "create", MODEL, "--per-hour", "1", "--effective-from", DAY["from"]]))
    answer(run(["costs", "end", hourly["id"], "--at", "2025-03-01 15:00"]))
    report = answer(run(["costs", "margins", *RANGE, "--group-by", "tenant", "--exchange", "USD:EUR:2"]))
    assert [(row["margin"], row["idle_hours"]) for row in report["data"]] == [
        ("35.5", "0"),
        ("-29.5", "14.75"),
    ]
    tried = answer(run(["costs", "break-even", MODEL, "--per-hour", "3", "--mix", "1:0:1"]))
    assert tried["data"][0]["machines"][0]["against"][0]["break_even_tokens_per_hour"] == 1_500_000
    answer(run(["costs", "withdraw", hourly["id"]]))
    assert [one["status"] for one in answer(run(["costs", "list"]))] == ["withdrawn", "current"]
    assert "per_million.output" in said(run(["costs", "create", MODEL, "--input", "1"]), 1)
    assert shop.member in said(run(["costs", "create", MODEL, "typo", "--per-hour", "1"]), 1)
