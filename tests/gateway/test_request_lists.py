import json

from tests.support.server import MODEL, code_of


def test_the_lists_and_the_export_take_the_same_filters(server, tenant):
    other_key = tenant.with_new_key(name="other")
    first, second = (one.chat().headers["x-request-id"] for one in (tenant, other_key))
    [newest, _] = tenant.records()
    for filters, expected in (
        ({"to": newest["created_at"]}, [first]),
        ({"from": newest["created_at"], "model": MODEL}, [second]),
        ({"key_id": tenant.key_id, "miss": "any", "status": "completed"}, [first]),
        ({"miss": "expired"}, []),
        ({"error": "overloaded"}, []),
    ):
        listed = server.admin("GET", "/requests", params={"tenant_id": tenant.id} | filters)
        own = tenant.get("/account/requests", **filters)
        exported = tenant.get("/account/exports/usage", format="jsonl", **filters).text.splitlines()
        assert (
            [one["id"] for one in listed.json()["data"]]
            == [one["id"] for one in own.json()["data"]]
            == expected
        )
        assert [json.loads(line)["request_id"] for line in exported] == expected
    for wrong in ({"miss": "luck"}, {"from": "soon"}, {"member": "engine"}, {"modle": MODEL}):
        assert code_of(tenant.get("/account/requests", **wrong))[0] == 400
