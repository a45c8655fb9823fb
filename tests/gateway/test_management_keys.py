from tests.support.console import new_user
from tests.support.server import Tenant, bearer


def test_a_program_makes_limits_rotates_and_revokes_keys_within_its_tenants_limits(server):
    tenant = server.new_tenant(limits={"requests_per_minute": 2})
    owner = new_user(server, "owner", tenant.id)
    page = owner.do(f"/tenants/{tenant.id}/keys/new-management", name="robot")
    secret = page.html.partition('id="secret">')[2].partition("<")[0]

    def manage(method, path="", key=secret, **body):
        return server.http.request(method, f"/v1/account/keys{path}", headers=bearer(key), json=body)

    assert Tenant(tenant.id, "", secret, server).chat().json()["error"]["code"] == "ordinary_key_required"
    assert manage("POST", key=tenant.secret).json()["error"]["code"] == "management_key_required"
    assert manage("POST", management=True).status_code == 403
    assert manage("POST", secret_sha256="0" * 64).status_code == 400
    made = manage("POST", name="app", limits={"allowed_models": []}).json()
    path, app = f"/{made['id']}", Tenant(tenant.id, made["id"], made["secret"], server)
    assert app.chat().status_code in (403, 404)
    manage("PATCH", path, limits={"allowed_models": None, "requests_per_minute": 100}).raise_for_status()
    assert [app.chat().status_code for _ in range(3)] == [200, 200, 429]
    rotated = manage("POST", f"{path}/rotate", overlap_seconds=0).json()["secret"]
    assert [manage("GET", key=one).status_code for one in (app.secret, rotated, secret)] == [401, 200, 200]
    assert manage("DELETE", path).json()["revoked_at"]
    assert manage("GET", key=rotated).status_code == 401
    log = server.admin("GET", "/audit", params={"target_id": made["id"]}).json()["data"]
    assert [(one["action"], one["actor_name"]) for one in log] == [
        (f"key.{verb}", "The key robot") for verb in ("revoke", "rotate", "update", "create")
    ]
