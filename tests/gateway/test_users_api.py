from tests.support.console import Visitor


def test_the_operator_invites_changes_signs_out_and_removes_a_user(server, tenant):
    invited = server.create("/users", email="Ana@Example.com", role="owner", tenant_id=tenant.id)
    path, ana = f"/users/{invited['id']}", Visitor(server, "ana@example.com")
    renewed = server.admin("POST", f"{path}/link").json()
    assert renewed["link"].startswith("/console/join/")
    assert not renewed["is_mailed"]
    assert ana.get(invited["link"].removeprefix("/console")).status == 404
    ana.join(renewed["link"])
    assert ana.is_signed_in
    [listed] = server.admin("GET", "/users", params={"tenant_id": tenant.id}).json()["data"]
    assert listed == server.admin("GET", path).json()
    assert (listed["email"], bool(listed["joined_at"])) == ("ana@example.com", True)
    changed = server.admin("PATCH", path, json={"role": "billing"}).json()
    assert (changed["role"], len(changed["warnings"])) == ("billing", 1)  # it was the only owner
    assert server.admin("PATCH", path, json={"role": "king"}).status_code == 400
    server.admin("POST", f"{path}/sign-out").raise_for_status()
    assert not ana.is_signed_in
    assert [server.admin(method, path).status_code for method in ("DELETE", "GET")] == [200, 404]
