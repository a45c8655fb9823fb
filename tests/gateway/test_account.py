from datetime import UTC, datetime, timedelta


def test_a_tenant_sees_its_own_account(server):
    server.new_tenant().chat()
    tenant = server.new_tenant(credit="1", limits={"requests_per_minute": 9})
    other_key = tenant.with_new_key()
    ids = [one.complete(ignore_eos=True).json()["id"] for one in (tenant, other_key)]

    assert tenant.get("/account").json() == server.admin("GET", f"/tenants/{tenant.id}").json()
    assert tenant.get("/account/balance").json() == {
        "balance": "0.999956",
        "left_to_spend": "0.999956",
        "currency": "USD",
        "billing": "prepaid",
        "credit_limit": None,
        "month": f"{datetime.now(UTC):%Y-%m}",
        "month_ends_at": f"{datetime.now(UTC).replace(day=28) + timedelta(days=4):%Y-%m}-01T00:00:00Z",
        "spent_this_month": "0.000044",
        "key_spent_this_month": "0.000022",
        "budgets": [],
    }
    usage = tenant.get("/account/usage", group_by="key").json()
    assert (usage["totals"]["cost"], len(usage["data"])) == ("0.000044", 2)
    first = tenant.get("/account/requests", limit=1).json()
    assert first["data"] + tenant.get("/account/requests", cursor=first["next_cursor"]).json()["data"] == [
        {name: value for name, value in one.items() if name not in ("member", "trace")}
        for one in tenant.records()
    ]
    assert tenant.get(f"/account/requests/{ids[0]}").json()["cost"] == "0.000022"
    assert [key["id"] for key in tenant.get("/account/keys").json()["data"]] == [
        other_key.key_id,
        tenant.key_id,
    ]
    assert tenant.get(f"/account/keys/{other_key.key_id}").json()["hint"] == other_key.secret[-4:]
    assert [entry["kind"] for entry in tenant.get("/account/ledger").json()["data"]] == [
        "usage",
        "usage",
        "credit",
    ]
    assert [price["tenant_id"] for price in tenant.get("/account/prices").json()["data"]] == [tenant.id]
