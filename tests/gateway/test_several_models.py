import pytest

from tests.support.commands import answer
from tests.support.server import Server, Tenant

DEAR = {"input": "10", "output": "50", "cache_read": "1", "cache_write": {"5m": "12.5"}}


def ask(tenant, model, **more):
    messages = [{"role": "user", "content": "x" * 200}]
    return tenant.chat(model=model, messages=messages, prompt_cache_options={"ttl": "5m"}, **more).json()


def test_a_model_added_from_the_same_folder_has_its_own_price_leases_and_cache(tmp_path, tiny_model, run):
    config, folder = tmp_path / "saltgate.toml", f'model = "{tiny_model}"'
    config.write_text(f'threads = 1\n[models.old]\n{folder}\naliases = ["default", "new"]\n')
    once = {"idempotency-key": "once"}
    with Server(tmp_path) as first:
        tenant = first.new_tenant(models=["old", "former"])
        stale = tenant.with_new_key(limits={"allowed_models": ["former"]})
        bought = ask(tenant, "default", headers=once)
        [written] = tenant.records()

    # One alias moves, one becomes a model, and a name with a price becomes one.
    config.write_text(
        f"threads = 1\n[models.old]\n{folder}\nmax_model_len = 512\n"
        f'[models.new]\n{folder}\naliases = ["default", "former"]\nmemory_share = 0.75\n'
    )
    with Server(tmp_path, admin_key=first.admin_key) as server:
        tenant = Tenant(tenant.id, tenant.key_id, tenant.secret, server)
        assert ("new is off sale" in server.output, "Starter price" in server.output) == (True, False)
        dear = server.create(
            "/prices", model="new", tenant_id=tenant.id, per_million=DEAR, min_cache_tokens=16
        )
        assert [(one.id, one.max_model_len) for one in tenant.sdk.models.list()] == [
            ("old", 512),
            ("new", 2048),
        ]
        pools = {one["model"]: one["sizes"] for one in server.admin("GET", "/cache").json()["data"]}
        assert pools["new"]["disk"] / pools["old"]["disk"] == pytest.approx(3, rel=0.2)

        [price] = answer(run("prices list --model former"))
        assert server.printed(r"alias former do not apply; set them for new: (.*)") == price["id"]
        assert server.printed(r"allows nothing; put new in its place: (.*)") == stale.key_id
        config.unlink()  # commands know the aliases without it
        rates = "--input 1 --output 1 --cache-read 1"
        assert "is an alias of 'new'" in run(f"prices create default {rates}").stderr
        assert "is an alias of 'new'" in run(f"keys update {stale.key_id} --allowed-models default").stderr
        assert answer(run(f"keys update {stale.key_id} --name renamed"))["name"] == "renamed"

        assert ask(tenant, "default", headers=once)["id"] == bought["id"]
        assert ask(tenant, "default")["saltgate"]["cache"]["reused_tokens"] == 0
        ask(tenant, "old")
        old, new, _ = tenant.records()
        leased = written["tokens"]["cache_write"]["5m"]
        assert (new["model"], new["price_id"], new["tokens"]["cache_write"]) == (
            "new",
            dear["id"],
            {"5m": leased},
        )
        assert (old["model"], old["price_id"], old["tokens"]["cache_read"]) == (
            "old",
            written["price_id"],
            leased,
        )
