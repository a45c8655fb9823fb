"""Limits and credit as a tenant meets them."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import openai
import pytest

from harness.programs import wait_for
from tests.support.server import MODEL, Tenant, code_of, events_of

EXACTLY = {"ignore_eos": True}
ENDLESS = {"max_tokens": 2000, "n": 16, **EXACTLY}
NO_MAXIMUM = {"max_tokens": None, "logit_bias": {97: 100}}
FREE = {"input": "0", "output": "0", "cache_read": "0"}
CHAT_PROMPT_TOKENS = 21


def millionths(amount):
    return f"{Decimal(amount).scaleb(-6).normalize():f}"


@pytest.fixture(params=["tenant", "key"])
def limited(server, request):
    if request.param == "tenant":
        return lambda **limits: server.new_tenant(limits=limits)
    return lambda **limits: server.new_tenant().with_new_key(limits=limits)


def test_requests_a_minute(limited):
    tenant = limited(requests_per_minute=2)
    responses = [tenant.chat(stream=stream) for stream in (False, True, False)]
    assert [one.status_code for one in responses] == [200, 200, 429]
    assert [one.headers["x-ratelimit-remaining-requests"] for one in responses] == ["1", "0", "0"]
    assert responses[0].headers["x-ratelimit-reset-requests"] == "1m0s"
    assert responses[2].headers["x-ratelimit-limit-requests"] == "2"
    assert 30 < int(responses[2].headers["retry-after"]) <= 60
    with pytest.raises(openai.RateLimitError, match="2 of its 2 requests a minute"):
        tenant.sdk.completions.create(model=MODEL, prompt="Hi")
    assert len(tenant.records()) == 2


def test_tokens_a_minute_leave_out_cache_reads(limited):
    tenant = limited(tokens_per_minute=1100)
    responses = [tenant.complete(prompt="x" * 1000, max_tokens=2, **EXACTLY) for _ in range(4)]
    assert [one.headers["x-ratelimit-remaining-tokens"] for one in responses] == ["98", "88", "78", "68"]
    assert code_of(tenant.complete(prompt="y" * 69)) == (429, "rate_limit_exceeded")
    assert tenant.complete(prompt="y" * 68).status_code == 200


def test_a_prompt_that_can_never_fit_the_rate_is_not_to_be_retried(limited):
    response = limited(tokens_per_minute=10).complete(prompt="x" * 11)
    assert (response.status_code, response.headers["x-should-retry"]) == (429, "false")


def test_a_running_reply_holds_its_max_tokens_against_the_rate(limited):
    tenant = limited(tokens_per_minute=30_000)
    with tenant.stream(**ENDLESS) as response:
        assert response.headers["x-ratelimit-remaining-tokens"] == "0"
        assert code_of(tenant.chat()) == (429, "rate_limit_exceeded")
    wait_for(lambda: tenant.chat().status_code == 200)


def test_concurrent_requests_and_a_refusal_uses_up_nothing(limited):
    tenant = limited(concurrent_requests=1, requests_per_minute=2)
    with tenant.stream(**ENDLESS):
        refusals = [tenant.chat() for _ in range(3)]
    assert {(*code_of(one), one.headers["retry-after"]) for one in refusals} == {
        (429, "concurrency_limit_exceeded", "1")
    }
    wait_for(lambda: tenant.chat().status_code == 200)


def test_a_monthly_budget(limited):
    tenant = limited(monthly_budget=millionths(2 * 22))
    *served, refused = (tenant.complete(**EXACTLY) for _ in range(3))
    assert ([one.status_code for one in served], code_of(refused)) == ([200, 200], (402, "budget_exceeded"))
    assert 0 < int(refused.headers["retry-after"]) <= 31 * 86_400


def test_the_account_shows_each_budget_and_each_dialect_refuses_a_spent_one(server):
    tenant = server.new_tenant(limits={"total_budget": "1"})
    tenant = tenant.with_new_key(limits={"models": {MODEL: {"monthly_budget": millionths(22)}}})
    assert tenant.complete(**EXACTLY).status_code == 200
    balance = tenant.get("/account/balance").json()
    assert [(one["period"], one["model"], one["spent"], one["resets_at"]) for one in balance["budgets"]] == [
        ("total", None, millionths(22), None),
        ("monthly", MODEL, millionths(22), balance["month_ends_at"]),
    ]
    body = {"model": MODEL, "max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]}
    refusals = [tenant.post(path, json=body) for path in ("/chat/completions", "/messages")]
    assert [(one.status_code, "retry-after" in one.headers) for one in refusals] == [
        (402, True),
        (402, False),
    ]
    assert (refusals[0].json()["error"]["code"], refusals[1].json()["error"]["type"]) == (
        "budget_exceeded",
        "billing_error",
    )


@pytest.mark.parametrize("max_tokens", [4, None])
def test_a_model_that_costs_nothing_is_served_past_the_budget_and_the_credit(server, tenant, max_tokens):
    tenant.complete()
    change = {"credit_limit": "0", "limits": {"monthly_budget": millionths(1)}}
    server.admin("PATCH", f"/tenants/{tenant.id}", json=change).raise_for_status()
    assert tenant.chat().status_code == 402
    server.create("/prices", model=MODEL, tenant_id=tenant.id, per_million=FREE)
    tokens = max_tokens or 300  # past the first step
    response = tenant.chat(max_tokens=max_tokens, min_tokens=tokens, stop="a", logit_bias={97: 100})
    assert response.json()["usage"]["completion_tokens"] >= tokens


def test_prepaid_credit_pays_the_tax_too(server):
    tenant = server.new_tenant(credit=millionths(110), tax_percent="25")
    shown = []
    for _ in range(4):
        shown.append(tenant.get("/account/balance").json()["left_to_spend"])
        assert tenant.complete(**EXACTLY).status_code == 200
    assert shown == [millionths(left) for left in (88, 66, 44, 22)]
    assert code_of(tenant.complete(max_tokens=1)) == (402, "insufficient_credit")
    assert (tenant.get("/account/balance").json()["left_to_spend"], tenant.balance()) == ("0", millionths(22))


def test_an_operator_writes_a_debt_off(server):
    tenant = server.new_tenant(credit_limit=millionths(22))
    assert [tenant.complete(**EXACTLY).status_code for _ in range(2)] == [200, 402]
    entries = [server.create(f"/tenants/{tenant.id}/write-offs", reference="goodwill") for _ in range(2)]
    assert [one["kind"] for one in entries[1].pop("warnings")] == ["repeated"]
    assert (entries[0], entries[0]["amount"], tenant.balance()) == (entries[1], millionths(22), "0")
    assert tenant.complete(**EXACTLY).status_code == 200


def test_allowed_models(limited):
    tenant = limited(allowed_models=["another"])
    assert code_of(tenant.chat()) == (403, "model_not_allowed")
    assert tenant.sdk.models.list().data == tenant.get("/account/prices").json()["data"] == []
    assert limited(allowed_models=[MODEL]).chat().status_code == 200


def test_a_tenants_keys_share_its_limit_and_each_has_its_own(server):
    tenant = server.new_tenant(limits={"requests_per_minute": 3})
    narrow = tenant.with_new_key(limits={"requests_per_minute": 1})
    statuses = [one.chat().status_code for one in (narrow, narrow, tenant, tenant, tenant)]
    assert statuses == [200, 429, 200, 200, 429]


def test_a_change_names_only_what_changes_and_counts_what_was_spent_before(server):
    tenant = server.new_tenant(limits={"requests_per_minute": 50, "concurrent_requests": 9})
    tenant.complete(**EXACTLY)
    change = {"limits": {"monthly_budget": millionths(43), "concurrent_requests": None}}
    limits = server.admin("PATCH", f"/tenants/{tenant.id}", json=change).json()["limits"]
    assert {name for name, limit in limits.items() if limit} == {"requests_per_minute", "monthly_budget"}
    assert tenant.complete().status_code == 402


def test_credit_for_ten_serves_ten_of_fifty_and_more_credit_more(server):
    tenant = server.new_tenant(credit=millionths(10 * 22))
    with ThreadPoolExecutor(50) as pool:
        statuses = sorted(
            pool.map(lambda index: tenant.complete(prompt=f"{index:02}", **EXACTLY).status_code, range(50))
        )
    assert (statuses, tenant.balance()) == ([200] * 10 + [402] * 40, "0")
    tenant.credit(millionths(22))
    assert tenant.complete().status_code == 200


def test_the_sdk_does_not_retry_when_money_is_out(server):
    tenant = server.new_tenant(billing="prepaid")
    with pytest.raises(openai.APIStatusError, match="only 0 of this tenant's credit") as refusal:
        tenant.sdk.with_options(max_retries=2).completions.create(model=MODEL, prompt="Hi")
    assert (refusal.value.status_code, refusal.value.request.headers["x-stainless-retry-count"]) == (402, "0")


def test_a_hold_is_for_the_worst_case_and_settling_releases_the_rest(server):
    tenant = server.new_tenant(credit=millionths(2 + 3 * 100 * 5))
    ends_at_once = {"n": 3, "stop": "a", "logit_bias": {97: 100}}
    assert tenant.complete(max_tokens=101, **ends_at_once).status_code == 402
    assert tenant.complete(max_tokens=100, **ends_at_once).json()["usage"]["completion_tokens"] == 3
    assert tenant.complete(max_tokens=98, **ends_at_once).status_code == 200


def test_a_hold_takes_a_cache_read_for_the_prompt_if_that_is_dearer(server):
    tenant = server.new_tenant(credit=millionths(5), rates={"input": "1", "cache_read": "3", "output": "0"})
    assert [tenant.complete(prompt=prompt).status_code for prompt in ("ab", "a")] == [402, 200]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("tokens", "n"), [(1, 1), (255, 1), (256, 1), (257, 1), (600, 2)])
def test_without_max_tokens_a_reply_ends_with_length_when_the_money_does(server, tokens, n, stream):
    tenant = server.new_tenant(credit=millionths(CHAT_PROMPT_TOKENS + 5 * tokens * n + 4))
    response = tenant.chat(stream=stream, n=n, **NO_MAXIMUM)
    choices = [
        choice
        for one in (events_of(response.text) if stream else [response.json()])
        for choice in one["choices"]
    ]
    text = "".join(choice["delta" if stream else "message"].get("content", "") for choice in choices)
    assert (text, list(filter(None, (one["finish_reason"] for one in choices)))) == (
        "a" * tokens * n,
        ["length"] * n,
    )
    assert tenant.balance() == millionths(4)
    assert tenant.chat(**NO_MAXIMUM).status_code == 402


def test_a_reply_without_max_tokens_does_not_lock_up_the_balance(server):
    tenant = server.new_tenant(credit=millionths(5 * 2000 * 16))
    with tenant.stream("/chat/completions", messages=[{"role": "user", "content": "Hi"}], n=16, **NO_MAXIMUM):
        assert tenant.complete(max_tokens=2000, n=4, stop="a", logit_bias={97: 100}).status_code == 200


def test_a_postpaid_tenant_stops_at_its_credit_limit(server):
    tenant = server.new_tenant(credit_limit=millionths(22))
    assert tenant.complete(**EXACTLY).status_code == 200
    assert (code_of(tenant.complete()), tenant.balance()) == ((402, "insufficient_credit"), millionths(-22))
    to_prepaid = {"billing": "prepaid", "credit_limit": None}
    assert server.admin("PATCH", f"/tenants/{tenant.id}", json=to_prepaid).status_code == 409
    tenant.credit(millionths(22))
    assert tenant.complete().status_code == 200


def test_a_key_expires(server, tenant):
    key = tenant.with_new_key(expires_at=(datetime.now(UTC) + timedelta(hours=1)).isoformat())
    assert key.chat().status_code == 200

    def expire_soon():
        soon = (datetime.now(UTC) + timedelta(seconds=0.3)).isoformat()
        return server.admin("PATCH", f"/keys/{key.key_id}", json={"expires_at": soon}).is_success and soon

    soon = wait_for(expire_soon)  # which is refused if that time has passed when it arrives
    assert "expired at" in wait_for(lambda: key.get("/models").json().get("error"))["message"]
    assert server.admin("POST", f"/keys/{key.key_id}/rotate").status_code == 409
    assert server.admin("POST", f"/tenants/{tenant.id}/keys", json={"expires_at": soon}).status_code == 400


def test_rotation_overlaps_and_keeps_the_keys_limits(server, tenant):
    def rotate(**body):
        secret = server.admin("POST", f"/keys/{first.key_id}/rotate", json=body).json()["secret"]
        return Tenant(tenant.id, first.key_id, secret, server)

    first = tenant.with_new_key(limits={"requests_per_minute": 2})
    second = rotate()
    assert [one.chat().status_code for one in (first, second, second)] == [200, 200, 429]
    third = rotate(overlap_seconds=0)
    assert [one.get("/models").status_code for one in (first, second, third)] == [401, 401, 200]
    fourth = rotate()
    server.admin("DELETE", f"/keys/{first.key_id}")
    assert [one.get("/models").status_code for one in (third, fourth)] == [401, 401]
    assert server.admin("POST", f"/keys/{first.key_id}/rotate").status_code == 409


def test_suspension(server, tenant):
    assert server.admin("POST", f"/tenants/{tenant.id}/suspend").json()["suspended_at"]
    assert code_of(tenant.chat()) == code_of(tenant.get("/account")) == (403, "tenant_suspended")
    server.admin("POST", f"/tenants/{tenant.id}/resume")
    assert tenant.chat().status_code == 200
