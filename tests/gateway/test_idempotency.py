from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.programs import wait_for
from tests.support.server import MODEL, code_of, events_of

KEY = {"idempotency-key": "order 66"}
VARIED = {"n": 2, "logprobs": True, "logit_bias": {97: 2, 98: 1}, "max_tokens": 8}


def test_a_repeat_gets_the_same_reply_and_uses_no_money_or_rate(server):
    tenant = server.new_tenant(credit="0.000101", limits={"requests_per_minute": 1})
    first, repeat = (tenant.chat(KEY, **VARIED) for _ in range(2))
    assert (repeat.status_code, repeat.content) == (200, first.content)
    assert [one.headers.get("idempotent-replayed") for one in (first, repeat)] == [None, "true"]
    assert [record["id"] for record in tenant.records()] == [repeat.headers["x-request-id"]]


def test_a_stream_is_replayed_through_the_sdk(tenant):
    def send():
        messages = [{"role": "user", "content": "Hi"}]
        with tenant.sdk.chat.completions.stream(
            model=MODEL,
            messages=messages,
            n=2,
            stop="a",
            extra_headers=KEY,
            stream_options={"include_usage": True},
            logit_bias={97: 3},
        ) as stream:
            return stream.get_final_completion()

    first, repeat = send(), send()
    assert (repeat.id, repeat.choices, repeat.usage) == (first.id, first.choices, first.usage)


def test_what_was_streamed_can_be_asked_for_whole(tenant):
    events, whole = events_of(tenant.complete(KEY, stream=True).text), tenant.complete(KEY).json()
    assert whole["choices"][0]["text"] == "".join(event["choices"][0]["text"] for event in events)
    assert whole["saltgate"] == events[-1]["saltgate"]


def test_twenty_at_once_run_once(tenant):
    with ThreadPoolExecutor(20) as pool:
        responses = list(pool.map(lambda _: tenant.complete(KEY, max_tokens=50), range(20)))
    [record] = tenant.records()
    assert {one.json().get("id") or code_of(one) for one in responses} <= {
        record["id"],
        (409, "idempotent_request_running"),
    }


def test_repeats_at_once_of_a_finished_request_all_get_its_reply(tenant):
    first = tenant.chat(KEY)
    with ThreadPoolExecutor(10) as pool:
        assert {one.content for one in pool.map(lambda _: tenant.chat(KEY), range(10))} == {first.content}


def test_a_key_belongs_to_one_tenant_and_one_request(server, tenant):
    first = tenant.chat(KEY).json()
    assert tenant.with_new_key().chat(KEY).json() == first
    assert server.new_tenant().chat(KEY).json()["id"] != first["id"]
    assert (
        code_of(tenant.chat(KEY, max_tokens=5))
        == code_of(tenant.complete(KEY))
        == (422, "idempotency_key_reused")
    )
    assert tenant.with_new_key(limits={"allowed_models": []}).chat(KEY).status_code == 403


def test_a_refusal_leaves_the_key_free(server):
    tenant = server.new_tenant(billing="prepaid")
    assert tenant.chat(KEY).status_code == 402
    tenant.credit("1")
    assert tenant.chat(KEY).status_code == 200


def test_a_request_that_its_client_left_is_not_run_again(tenant):
    endless = {"max_tokens": 2000, "n": 16, "ignore_eos": True}
    with tenant.stream(headers=KEY, **endless) as response:
        lines = response.iter_lines()
        next(lines)
        assert code_of(tenant.complete(KEY, **endless)) == (409, "idempotent_request_running")
    wait_for(lambda: code_of(tenant.complete(KEY, **endless)) == (409, "idempotent_request_cancelled"))
    assert [record["status"] for record in tenant.records()] == ["cancelled"]


@pytest.mark.parametrize("key", ["", "x" * 256])
def test_a_bad_key_is_refused(tenant, key):
    assert tenant.chat({"idempotency-key": key}).json()["error"]["param"] == "Idempotency-Key"
