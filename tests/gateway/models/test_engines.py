"""Engines of models in the database, alone and in a pool with an upstream."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import psutil

from harness.programs import wait_for
from tests.gateway.models.conftest import Catalog, attempts
from tests.support.server import Tenant, events_of

SMALL = {"kv_cache_tokens": 4096, "disk_cache_tokens": 8192, "ram_cache_tokens": 0}
LONG = [{"role": "user", "content": "x" * 300}]


def engines(server):
    return {one.pid for one in server.children("saltgate.engine.process")}


def context_of(tenant, name):
    return tenant.sdk.models.retrieve(name).max_model_len


def test_new_weights_take_over_once_loaded_and_bad_ones_never_do(tmp_path, tiny_model, upstream):
    broken = shutil.copytree(tiny_model, tmp_path / "broken")
    for file in broken.glob("*.safetensors"):
        file.write_bytes(file.read_bytes()[:-4096])
    with Catalog(tmp_path, "--model", "none", "--threads", 1) as server:
        name = server.add(upstream)
        tenant, statuses = server.new_tenant(models=[name]), []

        def keep_asking():
            while statuses[-1:] != ["stop"]:
                statuses.insert(0, tenant.chat(model=name).status_code)

        with ThreadPoolExecutor() as pool:
            asking = pool.submit(keep_asking)
            try:
                adding = {"source": str(tiny_model), "settings": SMALL | {"max_model_len": 1000}}
                assert "Keep an upstream until" in server.patch(name, **adding, upstreams=[]).text
                server.patch(name, **adding)
                wait_for(lambda: server.states(name)["engine"] == "up", 120)
                server.patch(name, upstreams=[]).raise_for_status()
                [first] = engines(server)
                with tenant.stream(model=name, max_tokens=900, ignore_eos=True) as stream:
                    server.patch(name, settings=SMALL | {"max_model_len": 999})
                    wait_for(lambda: context_of(tenant, name) == 999, 120)
                    assert events_of(stream.read().decode())[-1]["choices"][0]["finish_reason"] == "length"
                wait_for(lambda: first not in engines(server))
                assert server.patch(name, source=str(broken)).status_code == 200
                wait_for(lambda: (server.model(name)["pending"] or {}).get("state") == "down", 120)
            finally:
                statuses.append("stop")
        asking.result()
        assert (set(statuses), server.model(name)["status"]) == ({200, "stop"}, "ready")
        assert server.admin("GET", "/alerts").json()["data"][0]["type"] == "model.load_failed"
    with Catalog(tmp_path, "--threads", 1, admin_key=server.admin_key) as server:
        assert Tenant(tenant.id, tenant.key_id, tenant.secret, server).chat(model=name).status_code == 200
        server.admin("DELETE", f"/models/{name}")
        wait_for(lambda: not engines(server))
        assert "Traceback" not in server.output


def test_an_upstream_takes_an_engines_overflow_and_honours_its_leases(catalog, tiny_model, upstream):
    name = catalog.add(upstream, source=str(tiny_model), settings=SMALL)
    tenant = catalog.new_tenant(models=[name], price={"implicit_ttl": "5m"})

    def ask(**fields):
        tenant.chat(model=name, **{"messages": LONG} | fields).raise_for_status()
        record = tenant.records()[0]
        return record["member"], record["tokens"]["cache_read"], sum(record["tokens"]["cache_write"].values())

    assert ask() == ("engine", 0, 304)
    assert "Retire it after that" in catalog.admin("DELETE", f"/models/{name}").text
    [lease] = catalog.admin("GET", "/cache/leases", params={"tenant_id": tenant.id}).json()["data"]

    catalog.patch(name, engine={"draining": True})
    assert ask() == ("a", 300, 0)  # the upstream counts fewer tokens, and says that it had none cached
    renewed = catalog.admin("GET", "/cache/leases", params={"tenant_id": tenant.id}).json()["data"]
    assert max(one["expires_at"] for one in renewed) > lease["expires_at"]
    assert ask(cache_salt="other") == ("a", 0, 0)

    catalog.patch(name, engine={"priority": 1})
    marked = [{"type": "text", "text": "y" * 300, "cache_control": {"type": "ephemeral"}}]
    assert ask(messages=[{"role": "user", "content": marked}])[::2] == ("engine", 304)

    catalog.patch(name, engine={}, retires_at=(datetime.now(UTC) + timedelta(minutes=6)).isoformat())
    marked[0] |= {"text": "z" * 300, "cache_control": {"type": "ephemeral", "ttl": "1h"}}
    assert ask(messages=[{"role": "user", "content": marked}])[::2] == ("engine", 0)
    assert "retires before" in tenant.records()[0]["cache"]["miss"]["message"]

    with ThreadPoolExecutor() as pool:
        [engine] = map(psutil.Process, engines(catalog))
        engine.suspend()
        asking = pool.submit(ask)
        wait_for(lambda: catalog.metrics()["saltgate_running_requests",] == 1)
        engine.kill()
    assert asking.result() == ("a", 300, 0)
    assert attempts(tenant.records()[0]) == [("engine", "model_unavailable"), ("a", None)]
