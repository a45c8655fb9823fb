import sqlite3
from contextlib import closing

import pytest

from harness.programs import wait_for
from saltgate.billing.accounts.keys import import_key
from saltgate.billing.core.errors import ConflictError
from saltgate.billing.models.repository import definitions
from saltgate.billing.models.service import delete_model
from saltgate.billing.prices.service import create_starter_price
from saltgate.gateway.embedded import embedded_url
from saltgate.gateway.importing import writer
from saltgate.gateway.store import run_job
from tests.support.commands import answer, said
from tests.support.litellm import SAMPLES, deployment, key, said_of
from tests.support.server import MODEL, RATES, Tenant, code_of, serve_upstream

IMPORT = f"import litellm {SAMPLES}/config.yaml {SAMPLES}/keys.csv {SAMPLES}/teams.json"


def test_a_dry_run_lists_the_same_and_a_second_run_adds_nothing(
    run, tenants, migrated_url, monkeypatch, tmp_path
):
    monkeypatch.setenv("SALTGATE_DATABASE_URL", migrated_url)
    dry = answer(run(f"{IMPORT} --dry-run"))
    assert (answer(run("audit")), (tmp_path / "data").exists()) == ([], False)
    assert answer(result := run(IMPORT)) == dry
    assert "secret-of" not in result.output + said(run("audit"))
    assert dry["models"]["added"] == ["llama", "gpt-4o"]
    assert dry["keys"] == {
        "added": ["key Zürich prod", "key sk-...test"],
        "already_here": [],
        "left_out": ["key gone"],
    }
    assert dry["needs_price"] == ["gpt-4o"]
    assert "no equal" in said_of(dry, "general_settings.master_key")
    assert "'claude' is not a model here" in said_of(dry, "model llama")
    assert [one.fallbacks for one in run_job(migrated_url, definitions).values()] == [["gpt-4o"], ["llama"]]
    acme = tenants()["Acme"]
    assert (acme["external_id"], acme["limits"]["monthly_budget"]) == ("team-1", "100")
    prod = acme["keys"]["Zürich prod"]
    assert (prod["hint"], prod["limits"]["total_budget"]) == ("prod", "7.6")
    assert prod["expires_at"].startswith("2100-01-31T18:00:00")

    events = answer(run("audit"))
    again = answer(run(IMPORT))
    assert [again[kind]["already_here"] for kind in ("models", "tenants", "keys")] == [
        dry[kind]["added"] for kind in ("models", "tenants", "keys")
    ]
    assert answer(run("audit")) == events


def test_a_dry_run_makes_no_database(run, tmp_path):
    assert answer(run(f"{IMPORT} --dry-run"))["tenants"]["added"] == ["team Acme"]
    assert list(tmp_path.iterdir()) == []


def test_a_second_run_undoes_nothing(run, imported, tenants, tmp_path):
    records = {"team_id": "t", "rpm_limit": 5}, key("rotated", team_id="t"), key("since blocked", team_id="t")
    imported(*records)
    rotated = tenants()["t"]["keys"]["rotated"]["id"]
    for line in (*[f"keys rotate {rotated}"] * 2, "tenants update t --name New --external-id crm-1"):
        answer(run(line))
    run_job(embedded_url(tmp_path / "data"), lambda tx: delete_model(tx, "m"), "test")
    report = imported(*records[:2], records[2] | {"blocked": True}, key("new", team_id="t"))
    assert [report[kind]["added"] for kind in ("models", "tenants", "keys")] == [[], [], ["key new"]]
    assert "still works here" in said_of(report, "key since blocked")
    assert {name: len(one["keys"]) for name, one in tenants().items()} == {"New": 3}


def test_a_blocked_team_is_suspended_and_a_missing_page_is_listed(imported, tenants):
    report = imported({"team_id": "t", "blocked": True}, {"keys": [key("k", team_id="t")], "total_count": 12})
    assert tenants()["t"]["suspended_at"]
    assert "1 of 12 keys" in said_of(report, "the export")


def test_an_imported_price_is_below_its_cost_in_no_tier(run, imported):
    imported(model_list=[deployment(input_cost_per_token=1e-6, output_cost_per_token=2e-6)])
    [price] = answer(run("prices list"))
    assert (price["per_million"]["output"], price["tier_multipliers"]["batch"]) == ("2", "1")
    assert answer(run("costs margins"))["warnings"] == []


def test_a_dry_run_does_not_wait_for_the_write_lock(run, tmp_path):
    said(run("migrate"))
    with closing(sqlite3.connect(tmp_path / "data" / "saltgate.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        assert answer(run(f"{IMPORT} --dry-run"))["tenants"]["added"] == ["team Acme"]


def test_a_second_run_completes_one_that_stopped(run, imported, tenants, migrated_url, monkeypatch):
    async def failing(tx, tenant_id, new, *rest, **options):
        if new.name == "11":
            raise ConflictError("It is taken.")
        return await import_key(tx, tenant_id, new, *rest, **options)

    monkeypatch.setenv("SALTGATE_DATABASE_URL", migrated_url)
    records = {"team_id": "t"}, *(key(str(number), team_id="t") for number in range(12))
    monkeypatch.setattr(writer, "import_key", failing)
    with pytest.raises(AssertionError, match="stopped at team t"):
        imported(*records)
    monkeypatch.setattr(writer, "import_key", import_key)
    assert imported(*records)["keys"]["added"] == ["key 10", "key 11"]
    assert {name: len(one["keys"]) for name, one in tenants().items()} == {"t": 12}


def test_a_model_without_a_price_is_not_sold_at_a_starter_price(run, imported, upstream, tmp_path):
    models = [deployment(name, api_base=upstream.url, api_key="k") for name in ("unpriced", "once fixed")]
    with serve_upstream(tmp_path, upstream) as server:
        run_job(embedded_url(tmp_path / "data"), lambda tx: create_starter_price(tx, "once fixed"), "test")
        dry = imported(key("old"), model_list=models, options="--dry-run")  # with no encryption key yet
        assert imported(key("old"), model_list=models) == dry
        assert (dry["models"]["left_out"], dry["needs_price"]) == (["once fixed"], ["once fixed", "unpriced"])
        old = Tenant("", "", "sk-old", server)
        wait_for(lambda: old.chat(model="unpriced").status_code not in (401, 404, 503))
        assert code_of(old.chat(model="unpriced")) == (403, "model_not_priced")
        server.create("/prices", model="unpriced", per_million=RATES)
        wait_for(lambda: old.get("/models/unpriced").json()["is_ready"])
        assert old.chat(model="unpriced").json()["saltgate"]["cost"] == "0.000022"


def test_one_failure_imports_nothing(run, tenants):
    result = run(IMPORT, SALTGATE_ADMIN_KEY="sk-old-test")
    assert "Nothing was imported, because of key sk-...test" in said(result, 1)
    assert (tenants(), answer(run("audit"))) == ({}, [])


def test_an_old_key_works_within_its_old_budget(run, imported, upstream, tmp_path):
    """Each request costs 4, and the key had 10 left in all. Its team had 6 left of this month's 100."""
    prices = {"input_cost_per_token": 0, "output_cost_per_token": 1}
    with serve_upstream(tmp_path, upstream) as server:
        imported(
            key("old", max_budget=50, spend=40, models=["chat"]),
            {"team_id": "t", "max_budget": 100, "spend": 94, "budget_duration": "30d"},
            key("team", team_id="t"),
            model_list=[
                deployment("moved", model="hosted_vllm/m", api_base=upstream.url, api_key="k", **prices)
            ],
            router_settings={"model_group_alias": {"chat": "moved"}},
        )
        old, team = (Tenant("", "", secret, server) for secret in ("sk-old", "sk-team"))
        wait_for(lambda: all(one.get("/models/moved").json().get("is_ready") for one in (old, team)))
        assert [old.chat(model="chat").status_code for _ in range(3)] == [200, 200, 402]
        assert [team.chat(model="moved").status_code for _ in range(2)] == [200, 402]
        assert old.chat(model="chat", max_tokens=2).json()["saltgate"]["cost"] == "2"
        assert code_of(old.chat(model=MODEL)) == (403, "model_not_allowed")
    said(run("reconcile"))
