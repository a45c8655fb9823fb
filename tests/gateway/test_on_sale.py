"""Nothing is sold that the operator has not priced, or that a model cannot deliver."""

from tests.support.commands import said
from tests.support.server import MODEL, RATES, Server, code_of, serve_upstream


def test_a_model_that_joins_real_prices_is_off_sale_until_it_is_priced(tmp_path, upstream, run):
    said(run("tenants create Acme"))
    said(run("prices create old --input 1 --cache-read 0.1 --output 5"))
    assert "is off sale" in run(f"doctor --port 0 --upstream {MODEL}={upstream.url}").output
    with serve_upstream(tmp_path, upstream, "--upstream", f"old={upstream.url}") as server:
        assert (f"{MODEL} is off sale" in server.output, "Starter price" in server.output) == (True, False)
        tenant = server.new_tenant(rates=None)
        assert code_of(tenant.chat()) == (403, "model_not_priced")
        assert [model.id for model in tenant.sdk.models.list()] == ["old"]
        server.create("/prices", model=MODEL, per_million=RATES)
        assert tenant.chat().status_code == 200


def test_an_upstream_sells_only_the_tiers_that_it_is_said_to_keep_and_no_ttl(tmp_path, upstream):
    tables = f'[upstreams.plain]\nurl = "{upstream.url}"\n[upstreams.tiered]\nurl = "{upstream.url}"\n'
    (tmp_path / "saltgate.toml").write_text(f'{tables}tiers = ["flex"]\n')
    with Server(tmp_path) as server:
        assert "cache write" not in server.output
        at_the_starter_price, at_its_own = (
            server.new_tenant(models=one) for one in ([], ["plain", "tiered"])
        )
        for tenant in (at_the_starter_price, at_its_own):
            prices = tenant.get("/account/prices").json()["data"]
            assert [(one["per_million"]["cache_write"], one["implicit_ttl"]) for one in prices] == [
                ({}, None)
            ] * 2
            assert {one["model"]: one["tier_multipliers"] for one in prices} == {
                "plain": {"priority": None, "flex": None, "batch": "0.5"},
                "tiered": {"priority": None, "flex": "0.5", "batch": "0.5"},
            }
            for model, tier in (("plain", "flex"), ("plain", "priority"), ("tiered", "priority")):
                assert code_of(tenant.chat(model=model, service_tier=tier)) == (400, "tier_not_offered")
            for tier in ("flex", "default"):
                assert tenant.chat(model="tiered", service_tier=tier).json()["service_tier"] == tier
    assert [call.body.get("service_tier") for call in upstream.calls] == ["flex", None] * 2
