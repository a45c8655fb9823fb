"""What requests cost, from the tenant's side and the operator's."""

from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from harness.programs import wait_for
from tests.support.server import MODEL, RATES, bearer

TEN_TOKENS = {"max_tokens": 10, "ignore_eos": True}
LONG = {"model": MODEL, "prompt": "Hi", "max_tokens": 2000, "n": 16, "ignore_eos": True}


def cached_tokens(response):
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_prompt_sent_twice_is_read_from_the_cache_but_never_by_another_tenant(server):
    one, other = server.new_tenant(), server.new_tenant()
    prompt = "0123456789" * 100
    first, second, others = (
        tenant.complete(prompt=prompt, seed=1, **TEN_TOKENS) for tenant in (one, one, other)
    )
    assert [cached_tokens(response) for response in (first, second, others)] == [0, 992, 0]
    assert [response.json()["saltgate"]["cache"]["reused_tokens"] for response in (second, others)] == [
        992,
        0,
    ]
    assert [record["cost"] for record in one.records() + other.records()] == [
        "0.0001572",
        "0.00105",
        "0.00105",
    ]
    assert first.json()["choices"] == second.json()["choices"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["chat", "complete"])
def test_a_thousand_tokens_with_896_read_and_ten_out(tenant, route, stream):
    def send(filler):
        if route == "complete":
            return tenant.complete(prompt="x" * 900 + filler * 100, stream=stream, **TEN_TOKENS)
        messages = [{"role": "user", "content": "x" * 893 + filler * 88}]
        return tenant.chat(messages=messages, stream=stream, **TEN_TOKENS)

    send("a")
    assert '"cost":"0.0002436"' in send("b").text
    record = tenant.records()[0]
    assert record["tokens"] == {"uncached": 104, "cache_read": 896, "cache_write": {}, "output": 10}
    assert (record["cost"], record["status"], record["key_id"]) == ("0.0002436", "completed", tenant.key_id)


def test_a_tenants_keys_share_its_cache_and_cache_salt_divides_it(server, tenant):
    prompt = "x" * 40
    salts = ["", "a", "b", "a", ""]
    assert [cached_tokens(tenant.complete(prompt=prompt, cache_salt=salt)) for salt in salts] == [
        0,
        0,
        0,
        32,
        32,
    ]
    assert cached_tokens(server.new_tenant().complete(prompt=prompt, cache_salt="a")) == 0
    tenant.secret = server.create(f"/tenants/{tenant.id}/keys")["secret"]
    assert cached_tokens(tenant.complete(prompt=prompt)) == 32


def test_several_choices_pay_for_the_prompt_once(tenant):
    tenant.complete(prompt="x" * 100, n=3, **TEN_TOKENS)
    assert tenant.records()[0]["tokens"] == {
        "uncached": 100,
        "cache_read": 0,
        "cache_write": {},
        "output": 30,
    }


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_stops_generation_and_pays_for_what_was_done(server, tenant, stream):
    with tenant.abandoning(LONG | {"stream": stream}):
        server.new_tenant().complete(**TEN_TOKENS).raise_for_status()  # whose steps the earlier one shares
    [record] = wait_for(tenant.records)
    output = record["tokens"]["output"]
    assert record["status"] == "cancelled"
    assert 0 < output < 16 * 2000
    assert Decimal(record["cost"]) == Decimal(2 + 5 * output) / 10**6


def test_a_request_keeps_the_price_it_was_admitted_at(server, tenant):
    body = LONG | {"stream": True, "n": 1}
    with server.http.stream("POST", "/v1/completions", json=body, headers=bearer(tenant.secret)) as response:
        server.create("/prices", model=MODEL, tenant_id=tenant.id, per_million=RATES | {"output": "1000"})
        assert b'"cost":"0.010002"' in response.read()
    assert tenant.complete(**TEN_TOKENS).json()["saltgate"]["cost"] == "0.010002"


def test_a_model_without_a_price_is_refused(server):
    tenant = server.new_tenant(currency="CHF", rates=None)
    response = tenant.chat()
    assert (response.status_code, response.json()["error"]["code"]) == (403, "model_not_priced")
    assert (tenant.sdk.models.list().data, tenant.records()) == ([], [])


def test_what_clients_saw_is_what_records_rollups_and_balance_say(server, tenant):
    def send(index):
        return tenant.complete(prompt="shared prefix " * 3 + str(index), max_tokens=index + 1).json()

    with ThreadPoolExecutor(12) as pool:
        seen = {reply["id"]: reply["saltgate"]["cost"] for reply in pool.map(send, range(40))}
    total = sum(map(Decimal, seen.values()))
    assert {record["id"]: record["cost"] for record in tenant.records()} == seen
    totals = server.admin("GET", "/usage", params={"tenant_id": tenant.id}).json()["totals"]
    assert (totals["requests"], Decimal(totals["cost"])) == (40, total)
    assert Decimal(server.admin("GET", f"/tenants/{tenant.id}").json()["balance"]) == -total


def test_the_log_shows_tokens_and_cost_but_no_prompt_or_key(server, tenant):
    reply = tenant.complete(prompt="a private matter", **TEN_TOKENS).json()
    [line] = wait_for(lambda: [line for line in server.logged("request") if line["id"] == reply["id"]])
    assert (line["uncached"], line["cache_read"], line["output"], line["cost"]) == (16, 0, 10, "0.000066")
    assert "private matter" not in server.output
    assert tenant.secret not in server.output
