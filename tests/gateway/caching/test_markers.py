"""Leases as a tenant buys them, from a real server. A token is a byte, and the first text starts at 7."""

from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from harness.programs import wait_for
from tests.support.server import MODEL, RATES, bearer, events_of
from tests.support.sweeps import databases_in_turn

WITH_30M = RATES | {"cache_write": RATES["cache_write"] | {"30m": "1.5"}}
NO_OUTPUT = {"prompt_cache_options": {"prewarm": True}}


def part(text, ttl=None, field="cache_control"):
    kind = {"type": "ephemeral"} if field == "cache_control" else {"mode": "explicit"}
    return {"type": "text", "text": text} | ({field: kind | {"ttl": ttl}} if ttl else {})


def user(*parts):
    return {"role": "user", "content": list(parts)}


def send(tenant, *messages, **fields):
    """Its classes and its miss."""
    reply = tenant.chat(messages=messages, **fields).raise_for_status().json()
    tokens = tenant.get(f"/account/requests/{reply['id']}").json()["tokens"]
    return (tokens["uncached"], tokens["cache_read"], tokens["cache_write"]), reply["saltgate"]["cache"][
        "miss"
    ]


def classes(*arguments, **fields):
    return send(*arguments, **fields)[0]


def refusal(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]["param"], response.json()["error"]["message"]


@databases_in_turn
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("field", ["cache_control", "prompt_cache_breakpoint"])
def test_400_tokens_for_an_hour_and_592_for_five_minutes(tenant, field, stream):
    # Only the implicit breakpoint can come within 8 tokens of this template's end.
    messages = [user(part("a" * 393, "1h", field), part("b" * 587))]
    options = {"prompt_cache_options": {"prewarm": True}}
    price = {"model": MODEL, "tenant_id": tenant.id, "per_million": RATES, "min_cache_tokens": 16}
    tenant.server.create("/prices", **price, implicit_ttl="5m")

    def prewarm():
        create = tenant.sdk.chat.completions.create
        if not stream:
            return create(model=MODEL, messages=messages, **options)
        return list(
            create(
                model=MODEL, messages=messages, stream=True, stream_options={"include_usage": True}, **options
            )
        )[-1]

    first, second = prewarm(), prewarm()
    details = [reply.usage.prompt_tokens_details for reply in (first, second)]
    assert [(one.cached_tokens, one.cache_write_tokens) for one in details] == [(0, 992), (992, 0)]
    assert (first.usage.prompt_tokens, first.usage.completion_tokens) == (1000, 0)
    assert (first.saltgate["cost"], first.saltgate["cache"]["written_tokens"]) == (
        "0.001548",
        {"1h": 400, "5m": 592},
    )
    assert second.saltgate["cache"] == {
        "reused_tokens": 992,
        "matched_tokens": 992,
        "written_tokens": {},
        "miss": None,
    }


def test_a_prewarm_says_nothing_and_needs_a_breakpoint(tenant):
    [choice] = tenant.chat(messages=[user(part("a" * 50, "5m"))], max_tokens=0, **NO_OUTPUT).json()["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("", "length")
    assert refusal(tenant.chat(**NO_OUTPUT))[0] == "prompt_cache_options.prewarm"
    assert (
        refusal(tenant.chat(messages=[user(part("a", "5m"))], n=2, **NO_OUTPUT))[0]
        == "prompt_cache_options.prewarm"
    )


@pytest.mark.parametrize(
    ("marked", "fields", "expected"),
    [
        ({}, {}, (8, 0, {"30m": 112})),
        ({}, {"prompt_cache_options": {"mode": "explicit"}}, (120, 0, {})),
        ({}, {"prompt_cache_options": {"ttl": "60m"}}, (8, 0, {"1h": 112})),
        ({}, {"cache_control": {"type": "ephemeral"}}, (8, 0, {"5m": 112})),
        ({"cache_control": {"type": "ephemeral", "ttl": "1h"}}, {}, (8, 0, {"1h": 96, "30m": 16})),
        (
            {"prompt_cache_breakpoint": {"mode": "explicit"}},
            {"prompt_cache_options": {"mode": "explicit"}},
            (24, 0, {"30m": 96}),
        ),
        (
            {"prompt_cache_breakpoint": {"mode": "explicit"}},
            {"prompt_cache_options": {"ttl": "1h"}},
            (8, 0, {"1h": 96, "30m": 16}),
        ),
    ],
)
def test_the_ways_to_mark_and_the_implicit_breakpoint(server, marked, fields, expected):
    tenant = server.new_tenant(rates=WITH_30M)
    assert classes(tenant, {"role": "user", "content": "a" * 101} | marked, **fields) == expected


def test_markers_that_cannot_be_kept_to_are_refused_by_name(tenant):
    first, on_sale = "messages[0].content[0]", "TTLs on sale: 5m, 1h."
    for fields, param, cause in [
        ({"messages": [user(part("a", "12h"))]}, f"{first}.cache_control", on_sale),
        ({"messages": [user(part("a", "soon"))]}, f"{first}.cache_control", on_sale),
        ({"prompt_cache_breakpoint": {"mode": "explicit"}}, "prompt_cache_breakpoint", on_sale),
        ({"prompt_cache_options": {"mode": "explicit", "ttl": "30m"}}, "prompt_cache_options.ttl", on_sale),
        (
            {"messages": [user(part("a", "5m"), part("b", "1h"))]},
            "messages[0].content[1].cache_control",
            "Longer",
        ),
        ({"messages": [user(*[part("a", "5m")] * 5)]}, "messages[0].content[4].cache_control", "marks 5"),
        ({"messages": [user(part("a", "1h"))], "cache_control": {}}, "cache_control", "different TTLs"),
        ({"cache_control": {"type": "forever"}}, "cache_control.type", "forever"),
    ]:
        named, message = refusal(tenant.chat(**fields))
        assert (named, cause in message) == (param, True), message
    assert refusal(tenant.complete(cache_control={"type": "ephemeral"}))[0] == "cache_control"
    assert tenant.records() == []


def test_an_unknown_cache_option_is_named(tenant):
    [ignored] = tenant.chat(prompt_cache_options={"tll": "5m"}).json()["saltgate"]["ignored"]
    assert ignored["param"] == "prompt_cache_options.tll"


def test_a_lease_is_read_by_any_key_and_route_but_not_under_another_salt_key_or_tenant(server, tenant):
    marked, written = user(part("a" * 57, "5m")), (12, 0, {"5m": 64})
    assert classes(tenant, marked) == written
    assert classes(tenant.with_new_key(), marked, n=3) == (12, 64, {})
    raw = tenant.complete(prompt="<s><|turn|>user:" + "a" * 25).json()
    assert (
        raw["usage"]["prompt_tokens_details"]["cached_tokens"],
        raw["saltgate"]["cache"]["reused_tokens"],
    ) == (32, 16)
    others = [{"cache_salt": "k"}, {"prompt_cache_key": "k"}, {"cache_salt": "ab", "prompt_cache_key": "c"}]
    for fields in (*others, {"cache_salt": "a", "prompt_cache_key": "bc"}):
        assert classes(tenant, marked, **fields) == written
    assert classes(tenant, marked, prompt_cache_key="k") == (12, 64, {})
    assert classes(server.new_tenant(), marked, prompt_cache_key="k") == written


def test_many_at_once_pay_for_one_write_between_them(tenant):
    def ask(index):
        return classes(tenant, user(part("a" * 1593, "1h"), part(f"{index:03}")))

    with ThreadPoolExecutor(16) as pool:
        billed = list(pool.map(ask, range(16)))
    assert (billed.count((16, 0, {"1h": 1600})), billed.count((16, 1600, {}))) == (1, 15)


def test_a_miss_has_its_cause(server):
    tenant = server.new_tenant(limits={"cache_tokens": 400}, price={"min_cache_tokens": 32})

    def miss(*texts, ttl="5m"):
        *earlier, last = texts
        found = send(tenant, *(user(part(text)) for text in earlier), user(part(last, ttl)))[1]
        return found and (found["reason"], found.get("message_index"))

    rules, answer = "r" * 60, "a" * 40
    assert miss("short") == ("too_short", None)
    assert miss(rules, "Why?", answer) == ("not_cached", None)
    assert miss(rules, "Why?", answer) is None
    assert miss(rules, "Why?", answer, "m" * 30) == ("not_cached", None)
    # Messages 0, 1 and 2 meet within a block or two.
    assert miss(rules, "How?", answer) == ("differs", 1)
    assert miss(rules, "Why?", answer.upper()) == ("differs", 2)
    assert miss(rules[:-1] + "!", "Why?", answer) == ("differs", 0)
    assert miss("Today is Monday. " + rules) == ("differs", 0)
    assert miss(rules, ttl="1h") == ("shorter_ttl", None)
    billed, declined = send(tenant, user(part("x" * 400, "5m")))
    assert (billed, declined["reason"]) == ((419, 0, {}), "declined")
    assert "quota of 400" in declined["message"]


def test_naming_the_implicit_ttl_leaves_it_half_of_the_quota(server):
    tenant, message = server.new_tenant(limits={"cache_tokens": 100}), user(part("a" * 57))
    billed, miss = send(tenant, message, prompt_cache_options={"mode": "implicit", "ttl": "5m"})
    assert (billed, "only half" in miss["message"]) == ((76, 0, {}), True)
    assert classes(tenant, message, cache_control={"type": "ephemeral"}) == (12, 0, {"5m": 64})


def test_the_hold_covers_the_write(server):
    tenant, messages = server.new_tenant(credit="0.000139"), [user(part("a" * 57, "1h"))]
    assert tenant.chat(messages=messages, **NO_OUTPUT).status_code == 402
    tenant.credit("0.000001")
    assert (tenant.chat(messages=messages, **NO_OUTPUT).status_code, tenant.balance()) == (200, "0")


def test_writes_count_toward_tokens_a_minute_even_by_luck_and_leased_reads_do_not(server):
    tenant = server.new_tenant(limits={"tokens_per_minute": 300})
    assert [tenant.chat(messages=[user(part("a" * 153, "5m"))]).status_code for _ in range(3)] == [200] * 3
    assert tenant.chat(messages=[user(part("a" * 153, "1h"))]).status_code == 429


def test_a_repeat_under_an_idempotency_key_tells_of_the_first_write(tenant):
    fields = {"messages": [user(part("a" * 57, "1h"))], "headers": {"idempotency-key": "once"}}
    first = tenant.chat(**fields).json()
    assert events_of(tenant.chat(**fields, stream=True).text)[-1]["saltgate"] == first["saltgate"]
    assert first["saltgate"]["cache"]["written_tokens"] == {"1h": 64}


def test_a_conversation_is_what_its_last_turn_read_and_wrote_and_counts_once(server):
    tenant, messages = server.new_tenant(rates=WITH_30M), []
    for turn in "abcd":
        messages.append(user(part(turn * 35)))
        request_id = tenant.chat(messages=messages).json()["id"]
        messages.append({"role": "assistant", "content": "I see."})
    leases = tenant.get("/account/cache/leases").json()["data"]
    listed = sorted((one["start"], one["stop"], one["ttl"], one["request_id"]) for one in leases)
    assert listed == [(0, 160, "30m", request_id), (160, 224, "30m", request_id)]
    assert server.admin("GET", "/cache/leases", params={"tenant_id": tenant.id}).json()["data"] == leases
    [quota], [pool] = (
        tenant.get("/account/cache").json()["data"],
        server.admin("GET", "/cache").json()["data"],
    )
    assert (quota["leased_tokens"], quota["quota_tokens"]) == (224, pool["pool_tokens"] // 4)


@pytest.mark.parametrize("by", ["tenant", "operator"])
def test_a_purge_ends_one_tenants_leases_and_its_free_cache(server, by):
    tenant, other = (server.new_tenant(limits={"cache_tokens": 64}) for _ in range(2))
    marked, free = user(part("a" * 57, "1h")), user(part("b" * 57))
    for one in (tenant, other):
        send(one, marked), send(one, free)
    wait_for(lambda: len(server.block_files(tenant)) == 4)
    if by == "tenant":
        server.http.delete("/v1/account/cache", headers=bearer(tenant.secret)).raise_for_status()
    else:
        server.admin("DELETE", f"/tenants/{tenant.id}/cache").raise_for_status()
    assert tenant.get("/account/cache/leases").json()["data"] == []
    wait_for(lambda: not server.block_files(tenant))
    assert [classes(tenant, marked), classes(tenant, free)] == [(12, 0, {"1h": 64}), (76, 0, {})]
    assert (classes(other, marked), len(server.block_files(other))) == ((12, 64, {}), 4)
    event = server.admin("GET", "/audit", params={"tenant_id": tenant.id}).json()["data"][0]
    assert (event["action"], event["actor"] == f"key:{tenant.key_id}") == ("cache.purge", by == "tenant")


def test_a_quota_is_the_tenants_and_not_a_keys(server, tenant):
    assert (
        server.admin("POST", f"/tenants/{tenant.id}/keys", json={"limits": {"cache_tokens": 1}}).status_code
        == 400
    )
    for quota, written in ((0, {}), (None, {"5m": 64})):
        server.admin(
            "PATCH", f"/tenants/{tenant.id}", json={"limits": {"cache_tokens": quota}}
        ).raise_for_status()
        assert classes(tenant, user(part("a" * 57, "5m")))[2] == written


def test_advice_agrees_with_the_bill(server, tenant):
    for _ in range(3):
        send(tenant, user(part("a" * 57, "1h")), **NO_OUTPUT)
    report = tenant.get("/account/cache/advice").json()
    assert report == server.admin("GET", "/cache/advice", params={"tenant_id": tenant.id}).json()
    advice = report["tenant"]
    assert report["keys"] == {tenant.key_id: advice}
    replay = {name: Decimal(advice["replay"][name]) for name in ("paid", "without_cache")}
    assert (
        replay["paid"]
        == -Decimal(tenant.balance())
        == replay["without_cache"] - Decimal(advice["net_savings"])
    )
    assert advice["replay"]["best_ttl"] == "5m"
    assert refusal(server.admin("GET", "/cache/advice"))[0] == "tenant_id"
    assert refusal(tenant.get("/account/cache/advice", to="soon"))[0] == "to"
