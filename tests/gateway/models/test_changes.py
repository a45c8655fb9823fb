"""Models are added, changed and retired while the server runs."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from harness.programs import wait_for
from tests.gateway.models.conftest import members
from tests.support.commands import answer, said
from tests.support.server import MODEL, Server, Tenant, code_of, serve_upstream
from tests.support.upstream import Whole

KEY = "sk-upstream-hunter2"
URL = "http://127.0.0.1:1/v1"


def test_a_swap_takes_new_requests_at_once_and_lets_running_ones_end(catalog, mocks):
    name = catalog.add(mocks[0], wait=False)
    tenant, release = catalog.new_tenant(models=[name]), mocks[0].hold_replies()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(tenant.chat, model=name)
        wait_for(lambda: mocks[0].calls)
        assert catalog.patch(name, upstreams=members(mocks[1])).status_code == 200
        assert tenant.chat(model=name).status_code == 200
        assert catalog.admin("DELETE", f"/models/{name}").status_code == 204
        assert code_of(tenant.chat(model=name)) == (404, "model_not_found")
        time.sleep(0.1)
        release.set()
    assert (running.result().status_code, len(mocks[0].calls), len(mocks[1].calls)) == (200, 1, 1)


def test_a_drained_member_or_model_gets_nothing_new(catalog, mocks):
    name = catalog.add((mocks[0], {"draining": True}), mocks[1])
    tenant = catalog.new_tenant(models=[name])
    assert ({tenant.chat(model=name).status_code for _ in range(3)}, mocks[0].calls) == ({200}, [])
    assert catalog.patch(name, draining=True).json()["status"] == "draining"
    assert code_of(tenant.chat(model=name)) == (503, "model_unavailable")
    catalog.patch(name, draining=False)
    assert tenant.chat(model=name).status_code == 200


def test_from_its_date_a_retired_name_leads_to_the_successor(catalog, mocks):
    old, gone, new = catalog.add(mocks[0], aliases=["fast"]), catalog.add(mocks[0]), catalog.add(mocks[1])
    tenant = catalog.new_tenant(models=[old, gone, new])
    catalog.patch(old, retires_at=(datetime.now(UTC) + timedelta(hours=1)).isoformat(), successor=new)
    assert tenant.chat(model="fast").json()["model"] == old
    for name in (old, gone):
        catalog.patch(name, retires_at=(datetime.now(UTC) + timedelta(seconds=0.5)).isoformat())
    wait_for(lambda: catalog.model(gone)["status"] == "retired")
    assert [tenant.chat(model=name).json()["model"] for name in (old, "fast")] == [new, new]
    assert "was retired on" in tenant.chat(model=gone).json()["error"]["message"]
    assert {old, gone, new} & {one.id for one in tenant.sdk.models.list()} == {new}
    assert "successor of" in catalog.admin("DELETE", f"/models/{new}").text
    assert "circle" in catalog.patch(new, retires_at="2999-01-01T00:00:00Z", successor=old).text


def test_a_key_is_used_but_never_stored_plain_shown_or_sent_elsewhere(catalog, mocks):
    name = catalog.add((mocks[0], {"api_key": KEY}))
    tenant, shown = catalog.new_tenant(models=[name]), catalog.model(name)
    assert catalog.patch(name, upstreams=[shown["upstreams"][0] | {"weight": 2}]).status_code == 200
    tenant.chat(model=name)
    assert (mocks[0].calls[0].headers["authorization"], shown["members"][0]["has_api_key"]) == (
        f"Bearer {KEY}",
        True,
    )
    moved = catalog.patch(name, upstreams=members(mocks[1]))
    assert (moved.status_code, moved.json()["error"]["param"]) == (400, "upstreams[0].api_key")
    texts = [catalog.admin("GET", path).raise_for_status().text for path in ("/models", "/audit")]
    files = [one.read_bytes().decode("latin-1") for one in catalog._folder.rglob("*") if one.is_file()]
    assert not any(KEY in text for text in texts + files)
    catalog.patch(name, upstreams=members((mocks[0], {"api_key": None})))
    tenant.chat(model=name)
    assert "authorization" not in mocks[0].calls[1].headers


@pytest.mark.parametrize(
    ("fields", "param", "told"),
    [
        ({"upstreams": []}, "source", "needs a 'source'"),
        ({"upstreams": [{"url": "localhost:80"}]}, "upstreams[0].url", "starts with http://"),
        ({"upstreams": [{"url": "http://me:pw@127.0.0.1/v1"}]}, "upstreams[0].url", "has a user"),
        ({"upstreams": [{"url": URL, "weight": 0}]}, "upstreams[0].weight", ">= 1"),
        ({"upstreams": [{"url": URL, "name": "engine"}]}, "upstreams[0].name", "another member's"),
        ({"upstreams": [{"url": URL, "tokenizer": "/no/such"}]}, "upstreams[0].tokenizer", "not a folder"),
        ({"upstreams": [{"url": URL}]}, "upstreams[0].url", "cannot connect"),
        ({"source": "~nobody-here/x"}, "source", "not a folder"),
        ({"source": "/no/such"}, "source", "not a folder"),
        ({"source": "/no/such", "settings": {"thread": 1}}, "settings", "did you mean 'threads'"),
        ({"source": "/no/such", "settings": {"quantization": "int3"}}, "settings", "int3"),
        ({"settings": {"threads": 1}}, "settings", "needs a 'source'"),
        ({"fallbacks": ["nothing"]}, "fallbacks", "must name another model"),
        ({"successor": "nothing"}, "successor", "needs 'retires_at'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_definition_is_refused_with_its_cause_and_changes_nothing(
    catalog, upstream, fields, param, told
):
    name = catalog.add(upstream, wait=False)
    before, response = catalog.model(name)["upstreams"], catalog.patch(name, **fields)
    error = response.json()["error"]
    assert (response.status_code in (400, 409), error["param"], told in error["message"]) == (
        True,
        param,
        True,
    )
    assert catalog.model(name)["upstreams"] == before
    assert catalog.new_tenant(models=[name]).chat(model=name).status_code == 200
    catalog.admin("DELETE", f"/models/{name}")


def test_a_member_keeps_its_name_and_another_at_its_host_does_not_inherit_it(catalog, mocks):
    name, host = catalog.add((mocks[0], {"name": ""})), f"127.0.0.1:{mocks[0].server_port}"
    for model, expected in [("remote/name", host), ("other", f"{host}-2")]:
        changed = catalog.patch(name, {"force": True}, upstreams=[{"url": mocks[0].url, "model": model}])
        assert [one["name"] for one in changed.json()["members"]] == [expected]


def test_a_wrong_key_and_a_name_that_is_taken_are_refused(catalog, mocks):
    name, mocks[1].models = catalog.add(mocks[0], aliases=["taken"]), Whole(401, {})
    for body, told in [
        ({"name": "new", "upstreams": members(mocks[1])}, "check its api_key"),
        ({"name": f"{name}/", "upstreams": members(mocks[0])}, "must not begin or end"),
        ({"name": name, "upstreams": members(mocks[0])}, "already"),
        ({"name": "taken", "upstreams": members(mocks[0])}, "is an alias"),
    ]:
        assert told in catalog.admin("POST", "/models", json=body).json()["error"]["message"]
    assert catalog.patch(name, {"force": True}, upstreams=[{"url": URL}]).status_code == 200


def test_flags_make_a_fixed_pool_and_commands_change_the_rest(tmp_path, mocks, run, migrated_url):
    store = f"--database-url {migrated_url}"
    flags = *store.split(), "--upstream", f"{MODEL}={mocks[1].url}"
    with serve_upstream(tmp_path, mocks[0], *flags) as server:
        tenant = server.new_tenant(models=[MODEL, "live"])
        wait_for(lambda: tenant.chat() and mocks[0].calls and mocks[1].calls)
        assert "is fixed" in said(run(f"models drain {MODEL} {store}"), 1)
        said(run(f"models add live --upstream {mocks[2].url} --api-key-env KEY {store}", KEY=KEY))
        wait_for(lambda: tenant.chat(model="live").status_code == 200)
        said(run(f"models add-upstream live {mocks[0].url} --set name=spare --set priority=1 {store}"))
        said(run(f"models update-member live spare --set weight=2 {store}"))
        said(run(f"models drain live 127.0.0.1:{mocks[2].server_port} {store}"))
        wait_for(lambda: tenant.chat(model="live") and tenant.records()[0]["member"] == "spare")
        said(run(f"models remove-member live spare {store}"))
        said(run(f"models resume live 127.0.0.1:{mocks[2].server_port} {store}"))
        said(run(f"models retire live --at 2999-01-01 --successor {MODEL} {store}"))
        listed = answer(run(f"models list {store}"))
        assert [(one["name"], one["fixed"], one["successor"]) for one in listed] == [
            ("live", False, MODEL),
            (MODEL, True, None),
        ]
        created = {one.id: one.created for one in tenant.sdk.models.list()}

    # The key is in the data folder, and a server elsewhere needs to be given it.
    (elsewhere := tmp_path / "elsewhere").mkdir()
    with serve_upstream(elsewhere, mocks[0], *flags, admin_key=server.admin_key) as again:
        tenant = Tenant(tenant.id, tenant.key_id, tenant.secret, again)
        assert {one.id: one.created for one in tenant.sdk.models.list()} == created
        assert (tenant.chat(model="live").status_code, tenant.chat().status_code) == (503, 200)
        adding = f"models add more --upstream {mocks[2].url} --api-key-env KEY {store}"
        assert "has another data folder" in said(run(adding, KEY=KEY), 1)
        wait_for(lambda: "SALTGATE_ENCRYPTION_KEY" in again.admin("GET", "/models/live").text)
    given = {"SALTGATE_ENCRYPTION_KEY": (tmp_path / "data/encryption.key").read_text()}
    with Server(elsewhere, *store.split(), admin_key=server.admin_key, env=given) as again:
        tenant = Tenant(tenant.id, tenant.key_id, tenant.secret, again)
        assert tenant.chat(model="live").status_code == 200
        assert mocks[2].calls[-1].headers["authorization"] == f"Bearer {KEY}"
        assert [one.id for one in tenant.sdk.models.list()] == ["live"]  # and no default model
