"""Keys, ids and Stripe customers that come from another system."""

import hashlib
import uuid
from concurrent.futures import ThreadPoolExecutor

from tests.support.commands import answer, said
from tests.support.console import new_user
from tests.support.server import Tenant


def sha256(secret):
    return hashlib.sha256(secret.encode()).hexdigest()


def old_secret():
    return f"sk-{uuid.uuid4().hex[:22]}"


def import_key(tenant, digest):
    return tenant.server.admin("POST", f"/tenants/{tenant.id}/keys", json={"secret_sha256": digest})


def test_an_imported_key_works_within_its_limits_until_it_is_rotated(server, tenant):
    secret, limits = old_secret(), {"requests_per_minute": 1}
    digest = sha256(secret)
    key = server.create(f"/tenants/{tenant.id}/keys", name="old", secret_sha256=digest.upper(), limits=limits)
    assert (key["secret"], key["imported"], key["hint"]) == (None, True, "????")
    old = Tenant(tenant.id, key["id"], secret, server)
    assert [old.chat().status_code for _ in range(2)] == [200, 429]
    assert Tenant(tenant.id, key["id"], digest, server).get("/account").status_code == 401
    log = server.admin("GET", "/audit", params={"tenant_id": tenant.id})
    assert (log.json()["data"][0]["action"], digest in log.text.lower()) == ("key.import", False)

    rotated = server.admin("POST", f"/keys/{key['id']}/rotate", json={"overlap_seconds": 0}).json()
    assert (rotated["imported"], rotated["hint"]) == (False, rotated["secret"][-4:])
    assert old.get("/account").status_code == 401
    assert Tenant(tenant.id, key["id"], rotated["secret"], server).get("/account").status_code == 200
    assert import_key(tenant, digest).status_code == 409


def test_a_hash_that_cannot_be_a_new_key_is_refused(server, tenant):
    other = server.new_tenant(rates=None)
    for digest, status, cause in (
        (sha256(other.secret), 409, f"already known, from {other.key_id}"),
        (sha256(server.admin_key), 400, "admin key"),
        (sha256(""), 400, "empty string"),
        (sha256("x")[1:], 400, "64 hex digits"),
        (sha256("x") + "\n", 400, "64 hex digits"),
        ("", 400, "64 hex digits"),
        ("sk-the-secret-itself", 400, "64 hex digits"),
    ):
        refused = import_key(tenant, digest)
        assert (refused.status_code, refused.json()["error"]["param"]) == (status, "secret_sha256")
        assert (cause in refused.text, "itself" in refused.text) == (True, False)


def test_of_simultaneous_claims_to_a_secret_or_an_external_id_one_wins(server):
    tenants, digest = [server.new_tenant(rates=None) for _ in range(4)], sha256(old_secret())
    with ThreadPoolExecutor(4) as pool:
        keys = pool.map(lambda one: import_key(one, digest), tenants)
        assert sorted(one.status_code for one in keys) == [201, 409, 409, 409]
        change = {"external_id": digest}
        changes = pool.map(lambda one: server.admin("PATCH", f"/tenants/{one.id}", json=change), tenants)
        assert sorted(one.status_code for one in changes) == [200, 409, 409, 409]


def test_a_tenant_cannot_choose_a_secret(server, tenant):
    secret = old_secret()
    for key, status in ((tenant, 403), (tenant.with_new_key(management=True), 400)):
        assert key.post("/account/keys", json={"secret_sha256": sha256(secret)}).status_code == status
    owner, path = new_user(server, tenant_id=tenant.id), f"/tenants/{tenant.id}/keys/new"
    assert owner.send(path, owner.get(path), name="mine", secret_sha256=sha256(secret)).status == 200
    assert Tenant(tenant.id, "", secret, server).get("/account").status_code == 401


def test_a_tenant_is_found_by_its_external_id(server):
    external_id = f"team {uuid.uuid4()}"
    tenant = server.create("/tenants", name=f"Acme {uuid.uuid4()}", external_id=f" {external_id} ")

    def found():
        return server.admin("GET", "/tenants", params={"external_id": external_id}).json()["data"]

    assert found() == [tenant]
    taken = server.admin("POST", "/tenants", json={"name": "Twin", "external_id": external_id})
    assert (taken.status_code, tenant["id"] in taken.text) == (409, True)
    assert f"/tenants/{tenant['id']}" in new_user(server).get("/tenants", q=external_id).links
    server.admin("PATCH", f"/tenants/{tenant['id']}", json={"name": "Kept"}).raise_for_status()
    server.admin("PATCH", f"/tenants/{tenant['id']}", json={"external_id": None}).raise_for_status()
    assert found() == []


def test_the_command_line(run):
    tenant = answer(run("tenants create Acme --external-id team-7 --stripe-customer-id cus_1"))
    assert answer(run("tenants list --external-id team-7")) == [tenant]
    key = answer(run(f"keys create team-7 --secret-sha256 {sha256('sk-1')}"))
    assert (key["tenant_id"], key["imported"], "secret" in key) == (tenant["id"], True, False)
    as_admin = run(f"keys create team-7 --secret-sha256 {sha256('sk-2')}", SALTGATE_ADMIN_KEY="sk-2")
    assert "admin key" in said(as_admin, 1)
    assert "begins cus_" in said(run("tenants update team-7 --stripe-customer-id acct_1"), 1)
    answer(run("tenants create team-7"))
    assert "could mean" in said(run("keys list team-7"), 1)


def test_a_stripe_customer_is_checked_when_it_is_named(server_with_stripe):
    server, account, _ = server_with_stripe
    refused = server.admin("POST", "/tenants", json={"name": "Acme", "stripe_customer_id": "cus_typo"})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "stripe_customer_id")
    tenant = server.create("/tenants", name="Acme", stripe_customer_id=account.add("customer", "cus")["id"])
    change = {"stripe_customer_id": "cus_typo"}
    assert server.admin("PATCH", f"/tenants/{tenant['id']}", json=change).status_code == 400
    owner = new_user(server)
    for path in ("/tenants/new", f"/tenants/{tenant['id']}/edit"):
        page = owner.submit(path, name="Acme", **change)
        assert (page.status, "Stripe has no such customer in test mode" in page.text) == (400, True)
