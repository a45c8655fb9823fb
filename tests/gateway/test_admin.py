from datetime import UTC, datetime, timedelta

import jsonschema
import pytest

from tests.support.server import MODEL, RATES


def test_a_name_stays_the_text_it_was(server):
    name = "Müller & Söhne'; DROP TABLE tenants; <b>🧂"
    tenant = server.create("/tenants", name=name, currency="isk")
    assert (tenant["name"], tenant["currency"], tenant["balance"]) == (name, "ISK", "0")
    assert [one["kind"] for one in tenant.pop("warnings")] == ["unpriced_currency"]
    assert server.admin("GET", f"/tenants/{tenant['id']}").json() == tenant


def test_lists_are_paged_newest_first(server):
    made = [server.create("/tenants", name=str(number)) for number in range(3)]
    first = server.admin("GET", "/tenants", params={"limit": 2}).json()
    second = server.admin("GET", "/tenants", params={"limit": 1, "cursor": first["next_cursor"]}).json()
    assert first["data"] + second["data"] == made[::-1]


def test_a_key_is_shown_once_and_revoked_at_once(server, tenant):
    listing = server.admin("GET", f"/tenants/{tenant.id}/keys")
    assert tenant.secret not in listing.text
    assert [key["hint"] for key in listing.json()["data"]] == [tenant.secret[-4:]]
    assert tenant.chat().status_code == 200
    revoked = server.admin("DELETE", f"/keys/{tenant.key_id}").json()
    assert tenant.chat().status_code == 401
    assert server.admin("DELETE", f"/keys/{tenant.key_id}").json() == revoked


def test_credits(server, tenant):
    entry, again = (
        server.create(f"/tenants/{tenant.id}/credits", amount="10.50", reference="wire 1") for _ in range(2)
    )
    assert ([one["kind"] for one in again.pop("warnings")], again) == (["repeated"], entry)
    assert server.admin("GET", f"/tenants/{tenant.id}").json()["balance"] == "10.5"
    assert server.admin("GET", f"/tenants/{tenant.id}/ledger").json()["data"] == [entry]
    conflict = server.admin(
        "POST", f"/tenants/{tenant.id}/credits", json={"amount": "1", "reference": "wire 1"}
    )
    assert conflict.status_code == 409


def test_an_amount_sent_as_a_number_loses_no_digit(server):
    body = '{"model": "x", "per_million": {"input": 0.123456789012345678, "output": 5.0, "cache_read": 1e-3}}'
    rates = server.admin("POST", "/prices", content=body).json()["per_million"]
    assert rates == {"input": "0.123456789012345678", "output": "5", "cache_read": "0.001", "cache_write": {}}


def test_a_count_may_be_written_with_a_point(server):
    assert (
        server.create("/prices", model="x", per_million=RATES, min_cache_tokens=16.0)["min_cache_tokens"]
        == 16
    )


def test_a_future_price_waits_and_can_be_withdrawn(server, tenant):
    tomorrow = (datetime.now(UTC) + timedelta(days=1)).isoformat()
    dear = RATES | {"input": "1000"}
    price = server.create(
        "/prices", model=MODEL, tenant_id=tenant.id, per_million=dear, effective_from=tomorrow
    )
    assert tenant.complete(max_tokens=1).json()["saltgate"]["cost"] == "0.000007"
    assert server.admin("DELETE", f"/prices/{price['id']}").json()["withdrawn_at"]
    withdrawn, started = server.admin("GET", "/prices", params={"tenant_id": tenant.id}).json()["data"]
    assert withdrawn == server.admin("GET", f"/prices/{price['id']}").json()
    assert server.admin("DELETE", f"/prices/{started['id']}").status_code == 409


def test_the_starter_price_is_marked(server):
    starter = server.admin("GET", "/prices", params={"model": MODEL, "limit": 1000}).json()["data"][-1]
    assert (starter["starter"], starter["tenant_id"], starter["currency"]) == (True, None, "USD")
    assert starter["per_million"]["cache_write"] == {
        "5m": "0.125",
        "30m": "0.125",
        "1h": "0.2",
        "12h": "0.25",
    }


def test_usage_with_grouping_a_zone_and_an_unescaped_offset(server, tenant):
    reply = tenant.complete(max_tokens=1).json()
    query = "from=2020-01-01T05:30:00+05:30&to=2999-01-01&group_by=key,model&timezone=Asia/Kolkata"
    report = server.admin("GET", f"/usage?tenant_id={tenant.id}&{query}").json()
    [row] = report["data"]
    assert (report["from"], report["to"]) == ("2020-01-01T00:00:00Z", "2998-12-31T18:30:00Z")
    assert (row["key_id"], row["model"], row["cost"]) == (tenant.key_id, MODEL, reply["saltgate"]["cost"])
    assert row["start"].endswith("T00:00:00+05:30")
    assert server.admin("GET", f"/requests/{reply['id']}").json()["tokens"] == report["totals"]["tokens"]


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/tenants", None, "name"),
        ("/tenants", {"name": " "}, "'name' must not be empty"),
        ("/tenants", {"name": "a\0b"}, "control characters"),
        ("/tenants", {"name": "a", "currency": "DOLLARS"}, "ISO 4217"),
        ("/tenants", {"name": "a", "billing": "weekly"}, "billing"),
        ("/tenants", {"name": "a", "billing": "prepaid", "credit_limit": "1"}, "has no 'credit_limit'"),
        ("/tenants", {"name": "a", "limits": {"rpm": 1}}, "rpm"),
        ("/tenants", {"name": "a", "limits": {"requests_per_minute": 0}}, "limits.requests_per_minute"),
        ("/tenants", {"name": "a", "limits": {"monthly_budget": "-1"}}, "limits.monthly_budget"),
        ("/tenants", {"name": "a", "limits": {"allowed_models": [" "]}}, "limits.allowed_models"),
        ("/prices", {"model": "m", "per_million": RATES | {"input": "1,5"}}, "per_million.input"),
        ("/prices", {"model": "m", "per_million": RATES | {"output": "-1"}}, "not negative"),
        ("/prices", {"model": "m", "per_million": {"input": "1"}}, "output"),
        ("/prices", {"model": "m", "per_million": RATES, "effective_from": "2020-01-01T00:00:00Z"}, "past"),
        (
            "/prices",
            {"model": "m", "per_million": RATES, "effective_from": "2999-01-01T00:00:00"},
            "timezone",
        ),
        (
            "/prices",
            {"model": "m", "per_million": RATES, "effective_from": "9999-12-31T23:59:59-23:00"},
            "years",
        ),
    ],
)
def test_a_bad_body_is_refused_with_its_cause(server, path, body, cause):
    response = server.admin("POST", path, json=body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body", "code", "param"),
    [
        ("/tenants", {}, "missing_required_parameter", "name"),
        ("/prices", {"model": "m", "per_million": {}}, "missing_required_parameter", "per_million.input"),
        ("/tenants", {"name": "a", "colour": 1}, "invalid_value", "colour"),
        ("/tenants", {"name": "a", "limits": {"rpm": 1}}, "invalid_value", "limits.rpm"),
    ],
)
def test_a_missing_or_unknown_field_is_named(server, path, body, code, param):
    error = server.admin("POST", path, json=body).json()["error"]
    assert (error["code"], error["param"]) == (code, param)


@pytest.mark.parametrize(
    ("query", "param"),
    [
        ("/requests?limit=1001", "limit"),
        ("/requests?cursor=%00", None),
        ("/requests?cursor=zz", "cursor"),
        ("/requests?status=broken", "status"),
        ("/requests?state=failed", "state"),
        ("/usage?tenant=x", "tenant"),
        ("/tenants/ten_0/ledger?tenant_id=x", "tenant_id"),
        ("/usage?start=2027-01-01", "start"),
        ("/usage?from=yesterday", "from"),
        ("/usage?from=2027-01-02&to=2027-01-01", "from"),
        ("/usage?to=0001-01-01", "to"),
        ("/usage?bucket=week", "bucket"),
        ("/usage?group_by=colour", "group_by"),
        ("/usage?timezone=../../etc/passwd", "timezone"),
        ("/usage?timezone=Europe", "timezone"),
        ("/exports/usage?format=xls", "format"),
    ],
)
def test_a_bad_query_is_refused_with_its_field(server, query, param):
    response = server.admin("GET", query)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_an_unknown_id_is_not_found(server):
    for path in ("/tenants/x", "/tenants/x/keys", "/tenants/x/ledger", "/prices/x", "/requests/x"):
        assert server.admin("GET", path).status_code == 404
    for path in ("/requests?tenant_id=x", "/usage?tenant_id=x", "/prices?tenant_id=x"):
        assert server.admin("GET", path).status_code == 404
    for path in ("/keys/x", "/prices/x"):
        assert server.admin("DELETE", path).status_code == 404
    assert server.admin("POST", "/tenants/x/keys").status_code == 404
    assert (
        server.admin("POST", "/tenants/x/credits", json={"amount": "1", "reference": "r"}).status_code == 404
    )


def test_openapi_describes_what_the_routes_answer(server, tenant):
    tenant.chat()
    document = server.http.get("/openapi.json").json()
    for path, status in [
        ("/tenants", "200"),
        ("/prices", "200"),
        ("/requests", "200"),
        ("/usage", "200"),
        ("/prices/{price_id}", "default"),
    ]:
        described = document["paths"][f"/admin/v1{path}"]["get"]["responses"][status]["content"][
            "application/json"
        ]
        schema = described["schema"] | {"components": document["components"]}
        jsonschema.validate(server.admin("GET", path).json(), schema)
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate({}, schema)
