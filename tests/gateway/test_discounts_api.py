"""Ends and discounts through the API and the commands. The list price is the starter's: input 0.10."""

from decimal import Decimal

from tests.support.commands import answer
from tests.support.server import MODEL


def test_a_tenant_is_listed_and_billed_at_the_list_price_less_its_discount(server, tenant):
    [own] = server.admin("GET", "/prices", params={"tenant_id": tenant.id}).json()["data"]
    discount = server.create("/discounts", tenant_id=tenant.id, percent="25")
    assert [one["kind"] for one in discount["warnings"]] == ["own_price"]
    assert server.admin("POST", f"/prices/{own['id']}/end").json()["effective_until"]

    [price] = tenant.get("/account/prices").json()["data"]
    listed = server.admin("GET", f"/prices/{price['list_price_id']}").json()["per_million"]
    assert (listed["input"], price["per_million"]["input"], price["discount_percent"]) == (
        "0.1",
        "0.075",
        "25",
    )
    assert server.admin("GET", f"/prices/{price['id']}").json()["per_million"] == price["per_million"]
    assert "0.000000075" in tenant.get("/models").text
    assert [one["id"] for one in tenant.get("/account/discounts").json()["data"]] == [discount["id"]]
    assert server.new_tenant().get("/account/discounts").json()["data"] == []

    tenant.chat().raise_for_status()
    assert server.admin("POST", f"/discounts/{discount['id']}/end", json={}).status_code == 200
    tenant.chat(messages=[{"role": "user", "content": "And now?"}]).raise_for_status()
    for record, share in zip(tenant.records(), ("1", "0.75"), strict=True):
        rates = {"uncached": "input", "cache_read": "cache_read", "output": "output"}
        at_list = sum(record["tokens"][name] * Decimal(listed[rate]) for name, rate in rates.items()) / 10**6
        assert Decimal(record["cost"]) == at_list * Decimal(share)


def test_the_commands_end_prices_give_discounts_and_print_warnings(run):
    answer(run("tenants create Acme"))
    own = answer(run(f"prices create {MODEL} --tenant Acme --input 1 --output 5 --cache-read 0.1"))
    ended = run(f"prices end {own['id']} --at 2999-01-01")
    assert answer(ended)["effective_until"] == "2999-01-01T00:00:00Z"
    assert "Warning: " in ended.stderr
    assert "the requests of Acme will be refused" in ended.stderr
    assert answer(run(f"prices cancel-end {own['id']}")) == own

    discount = answer(run("discounts create Acme 12.5 --effective-from 2999-01-01"))
    assert answer(run(f"discounts end {discount['id']} --at 2999-02-01"))["effective_until"]
    assert answer(run(f"discounts cancel-end {discount['id']}")) == discount
    assert [answer(run(f"discounts withdraw {discount['id']}"))] == answer(
        run("discounts list --tenant Acme")
    )
