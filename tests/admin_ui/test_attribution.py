"""End users and tags, from each dialect's request to the API, the portal and the files."""

import json
from decimal import Decimal

from saltgate.billing.metering.attribution.names import MOST_TAGS, recorded_name
from tests.support.books import rows_of
from tests.support.console import new_user
from tests.support.server import MODEL, bearer

DEVICE, SESSION = "a" * 64, "0b1c2d3e-0000-4000-8000-123456789abc"
HI = [{"role": "user", "content": "Hi"}]


def test_every_dialect_names_its_end_user(server, tenant):
    def recorded(response, *ignored):
        assert response.status_code == 200, response.text
        assert [one["param"] for one in response.json()["saltgate"].get("ignored", [])] == list(ignored)
        record = tenant.records()[0]
        return record["end_user"], *record.get("tags", [])

    def messages(user_id):
        body = {"model": MODEL, "messages": HI, "max_tokens": 1, "metadata": {"user_id": user_id}}
        return tenant.post("/messages", json=body)

    tags = {"x-saltgate-tags": "team=é, prod,,prod".encode()}
    assert recorded(tenant.chat(tags, user="old", safety_identifier="ann")) == ("ann", "team=é", "prod")
    assert recorded(tenant.complete(user=42)) == ("42",)
    assert recorded(tenant.complete(user={"id": 1}), "user") == (None,)
    assert recorded(tenant.complete(user=(odd := "a\0" * 5000))) == (recorded_name(odd),)
    assert recorded(tenant.complete({"x-saltgate-tags": "é,è".encode("latin-1")})) == (None, r"\xe9", r"\xe8")
    many = {"x-saltgate-tags": ",".join(map(str, range(100)))}
    assert recorded(tenant.complete(many), "x-saltgate-tags") == (None, *map(str, range(MOST_TAGS)))
    response = tenant.post(
        "/responses", json={"model": MODEL, "input": "Hi", "max_output_tokens": 1, "user": "bob"}
    )
    assert recorded(response) == ("bob",)

    person = f"user_{DEVICE}_account_"
    assert recorded(messages(f"{person}_session_{SESSION}")) == (person,)
    newer = json.dumps({"device_id": DEVICE, "account_uuid": "", "session_id": SESSION})
    assert recorded(messages(newer)) == (person,)

    body = {"messages": [{"role": "user", "content": [{"text": "Hi"}]}], "inferenceConfig": {"maxTokens": 1}}
    body["requestMetadata"] = {"user_id": "cy", "team": "search"}
    headers = [*bearer(tenant.secret).items(), ("x-saltgate-tags", "prod"), ("x-saltgate-tags", "eu")]
    response = server.http.post(f"/model/{MODEL}/converse", json=body, headers=headers)
    assert recorded(response) == ("cy", "team=search", "prod", "eu")

    report = server.admin("GET", "/usage", params={"tenant_id": tenant.id, "group_by": "end_user"}).json()
    assert sum(Decimal(row["cost"]) for row in report["data"]) == Decimal(report["totals"]["cost"])
    assert {row["end_user"] for row in report["data"]} == {one["end_user"] for one in tenant.records()}
    assert len(tenant.get("/account/requests", tag="prod").json()["data"]) == 2
    assert tenant.get("/account/usage", end_user=recorded_name(odd)).json()["totals"]["requests"] == 1
    assert DEVICE not in server.output


def test_the_portal_shows_names_as_text_and_erases_one(server, tenant):
    name = "=<marquee>ann"
    tenant.complete({"x-saltgate-tags": "<marquee>,b"}, user=name)
    tenant.complete(user="bob")
    tenant.complete()
    owner = new_user(server, tenant_id=tenant.id)
    by_user, by_tag = owner.get("/usage", group_by="end_user"), owner.get("/usage", group_by="tag")
    requests = owner.get("/requests", tag="b")
    [link] = [link for link in requests.links if "req_" in link]
    for page in (by_user, by_tag, requests, owner.get(link), owner.get("/usage", end_user=name)):
        assert (page.status, "<marquee>" in page.text or "&lt;marquee" in page.html) == (200, True)
        assert "marquee" not in page.tags
    assert "(no end user)" in by_user.text
    assert "may add up to more than the total" in by_tag.text
    assert ['"kind": "bars"' in page.html for page in (by_user, by_tag)] == [True, False]  # bars are stacked
    assert owner.get("/usage", group_by="tag", end_user=name).status == 400
    export = next(link for link in by_user.links if link.startswith("/usage/export?format=csv"))
    rows = rows_of(owner.http.get(export).content, "csv")
    assert {row["end_user"] for row in rows} == {f"'{name}", "bob", ""}

    erased = owner.do(f"/tenants/{tenant.id}/end-users/erase", end_user=name)
    assert "erased from 1 request." in erased.text
    assert name not in erased.text
    path, body = "/account/end-users/erase", {"end_user": "bob"}
    assert tenant.post(path, json=body).status_code == 403
    assert tenant.with_new_key(management=True).post(path, json=body).json()["requests"] == 1
    assert [one["end_user"] for one in tenant.records()] == [None, "(others)", "(others)"]
