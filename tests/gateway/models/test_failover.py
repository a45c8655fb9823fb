"""Pools of upstreams: who gets a request, and what happens when that one fails."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from harness.programs import free_port, wait_for
from tests.gateway.models.conftest import attempts
from tests.support.server import RATES, code_of, events_of
from tests.support.upstream import Unframed, Whole, like_vllm

LATER = {"priority": 1}


def failing(_call):
    return Whole(500, {"error": {"message": "CUDA error\0"}}, headers={"x-request-id": "theirs-1"})


def says(text):
    return [{"role": "user", "content": text}]


def test_weights_share_the_requests_and_a_later_priority_gets_none(catalog, mocks):
    name = catalog.add((mocks[0], {"weight": 3}), mocks[1], (mocks[2], LATER))
    tenant = catalog.new_tenant(models=[name])
    assert {tenant.chat(model=name).status_code for _ in range(20)} == {200}
    assert [len(one.calls) for one in mocks] == [15, 5, 0]


def test_a_conversation_stays_with_its_cache_and_another_salt_has_none(catalog, mocks):
    name = catalog.add(*mocks)
    tenant = catalog.new_tenant(models=[name])
    for turn in range(1, 5):
        for topic in ("sea", "sky"):
            tenant.chat(model=name, messages=says(f"{topic} " * 100) * turn)
    assert sorted(len(one.calls) for one in mocks) == [0, 4, 4]
    tenant.chat(model=name, messages=says("sea " * 100), cache_salt="other")
    assert sorted(len(one.calls) for one in mocks) == [1, 4, 4]


def test_what_a_member_has_no_room_for_overflows(catalog, mocks):
    name = catalog.add((mocks[0], {"max_requests": 2}), (mocks[1], LATER))
    tenant, release = catalog.new_tenant(models=[name]), mocks[0].hold_replies()
    with ThreadPoolExecutor() as pool:
        held = [pool.submit(tenant.chat, model=name) for _ in range(2)]
        wait_for(lambda: len(mocks[0].calls) == 2)
        assert tenant.chat(model=name).status_code == 200
        release.set()
    assert [one.result().status_code for one in held] == [200, 200]
    assert [one["member"] for one in tenant.records()] == ["b", "a", "a"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_is_retried_elsewhere_and_paid_for_once(catalog, mocks, stream):
    name = catalog.add(mocks[0], (mocks[1], LATER))
    tenant = catalog.new_tenant(models=[name], credit="1", limits={"requests_per_minute": 1})
    mocks[0].script = failing
    mocks[1].script = lambda call: (event | {"id": "theirs-2"} for event in like_vllm(call))
    response = tenant.chat(model=name, stream=stream)
    assert (response.status_code, "theirs" in response.text, "error" in response.text) == (200, False, False)
    [record] = tenant.records()
    assert (record["member"], record["cost"], tenant.balance()) == ("b", "0.000022", "0.999978")
    assert [(one["member"], one["upstream_id"], one.get("cause")) for one in record["trace"]["attempts"]] == [
        ("a", "theirs-1", "it answered with status 500: CUDA error "),
        ("b", "theirs-2", None),
    ]


def test_a_reply_that_breaks_off_begins_again_unless_its_client_has_seen_any(catalog, mocks):
    name = catalog.add(mocks[0], (mocks[1], LATER))
    may_break = threading.Event()

    def breaking_off(call):
        yield call.piece("lost")
        may_break.wait(60 if len(mocks[0].calls) > 1 else 0.2)  # the first has no client to say when
        yield Unframed(b"not a chunk")

    tenant, mocks[0].script = catalog.new_tenant(models=[name]), breaking_off
    key = {"idempotency-key": "one"}
    for _ in ("served", "replayed"):
        assert tenant.chat(key, model=name).json()["choices"][0]["message"]["content"] == "aaaa"
    with tenant.stream(model=name) as response:
        lines = response.iter_lines()
        next(line for line in lines if "lost" in line)
        may_break.set()
        streamed = events_of("\n".join(lines))
    assert streamed[-1]["error"]["code"] == "upstream_failed"
    assert [(one["status"], one["cost"]) for one in tenant.records()] == [
        ("failed", "0"),
        ("completed", "0.000022"),
    ]


def test_a_refusal_of_the_request_itself_is_not_retried(catalog, mocks):
    name = catalog.add(mocks[0], (mocks[1], LATER))
    tenant, mocks[0].script = (
        catalog.new_tenant(models=[name]),
        lambda _: Whole(400, {"message": "Not remote/name."}),
    )
    assert {tenant.chat(model=name).status_code for _ in range(4)} == {400}
    assert tenant.chat(model=name).json()["error"]["message"].endswith(f"Not {name}.")  # and names no member
    assert (len(mocks[0].calls), mocks[1].calls) == (5, [])


def test_a_member_at_its_rate_limit_is_left_alone_for_as_long_as_it_asks(catalog, mocks):
    name = catalog.add(mocks[0], (mocks[1], LATER))
    tenant = catalog.new_tenant(models=[name])
    mocks[0].script = lambda _: Whole(429, {}, headers={"retry-after": "30"})
    assert {tenant.chat(model=name).status_code for _ in range(3)} == {200}
    assert (len(mocks[0].calls), catalog.states(name)["a"]) == (1, "up")


def test_a_failing_member_is_ejected_and_brought_back_with_an_alert_for_each(catalog, mocks):
    name = catalog.add(mocks[0], (mocks[1], LATER))
    tenant = catalog.new_tenant(models=[name])
    mocks[0].script = mocks[0].probe_script = failing
    assert {tenant.chat(model=name).status_code for _ in range(4)} == {200}
    assert attempts(tenant.records()[0]) == [("b", None)]
    wait_for(lambda: catalog.states(name)["a"] == "down")
    mocks[0].script = like_vllm
    wait_for(lambda: tenant.chat(model=name) and tenant.records()[0]["member"] == "a")
    wait_for(lambda: catalog.alerts_of(name) == [("member.down", "a"), ("member.up", "a")])


def test_one_tenants_bad_prompts_take_a_member_from_no_other(catalog, mocks):
    name = catalog.add(mocks[0], (mocks[1], LATER))
    tenant, other = catalog.new_tenant(models=[name]), catalog.new_tenant(models=[name])
    mocks[0].script, mocks[0].probes = (
        lambda call: (failing if "bad" in str(call.body["messages"]) else like_vllm)(call),
        [],
    )
    assert {tenant.chat(model=name, messages=says("bad")).status_code for _ in range(3)} == {200}
    wait_for(lambda: mocks[0].probes)
    assert catalog.metrics()["saltgate_member_up", "a", name] == 1
    other.chat(model=name)
    assert attempts(other.records()[0]) == [("a", None)]


@pytest.mark.parametrize("change", ["drain", "remove", "retire"])
def test_a_change_does_not_strand_a_running_request_or_widen_its_access(catalog, mocks, change):
    heir, release = catalog.add(mocks[2]), threading.Event()
    name = catalog.add(mocks[0], (mocks[1], LATER))
    tenant = catalog.new_tenant(models=[name, heir], limits={"allowed_models": [name]})
    mocks[0].script = lambda call: release.wait(60) and failing(call)
    changes = {
        "drain": {"draining": True},
        "remove": {"upstreams": catalog.model(name)["upstreams"][1:]},
        "retire": {"retires_at": "2020-01-01T00:00:00Z", "successor": heir},
    }
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(tenant.chat, model=name)
        wait_for(lambda: mocks[0].calls)
        catalog.patch(name, **changes[change]).raise_for_status()
        release.set()
    assert (asking.result().status_code, mocks[2].calls) == (502 if change == "retire" else 200, [])


def test_a_frozen_member_loses_even_the_replies_that_it_has_begun(catalog, mocks):
    name = catalog.add(mocks[0], (mocks[1], LATER))
    tenant, thawed = catalog.new_tenant(models=[name]), mocks[0].hold_replies()
    mocks[0].answering.clear()
    assert tenant.chat(model=name).json()["choices"][0]["message"]["content"] == "aaaa"
    assert attempts(tenant.records()[0]) == [("a", "upstream_timeout"), ("b", None)]
    thawed.set()
    mocks[0].answering.set()
    wait_for(lambda: tenant.chat(model=name) and tenant.records()[0]["member"] == "a")


def test_a_member_that_answers_may_take_its_time_unless_it_has_a_timeout(catalog, mocks):
    mocks[0].script = lambda call: time.sleep(1.6) or like_vllm(call)
    patient = catalog.add(mocks[0], (mocks[1], LATER))
    hasty = catalog.add((mocks[0], {"first_token_timeout_ms": 100}), (mocks[1], LATER))
    tenant = catalog.new_tenant(models=[patient, hasty])
    assert [tenant.chat(model=name).status_code for name in (patient, hasty)] == [200, 200]
    assert list(map(attempts, tenant.records())) == [[("a", "upstream_timeout"), ("b", None)], [("a", None)]]


def test_a_member_that_lags_far_behind_its_equals_loses_its_waiting_requests(catalog, mocks):
    name = catalog.add(mocks[0], mocks[1])
    tenant, release = catalog.new_tenant(models=[name]), threading.Event()
    assert {tenant.chat(model=name).status_code for _ in range(2)} == {200}
    mocks[0].script = lambda call: release.wait(60) and like_vllm(call)
    mocks[1].script = lambda call: like_vllm(call, pause=0.1)
    with ThreadPoolExecutor(10) as pool:
        assert set(pool.map(lambda _: tenant.chat(model=name).status_code, range(10))) == {200}
    release.set()
    assert {one["member"] for one in tenant.records()[:10]} == {"b"}


def test_a_fallback_serves_at_its_own_price_and_only_those_who_may_use_it(catalog, mocks):
    spare = catalog.add(mocks[1])
    name = catalog.add(mocks[0], fallbacks=[spare])
    tenant, mocks[0].script = catalog.new_tenant(models=[name]), failing
    assert code_of(tenant.chat(model=name)) == (502, "upstream_failed")  # the fallback has no price for it
    catalog.create("/prices", model=spare, tenant_id=tenant.id, per_million=RATES | {"output": "50"})
    limited = tenant.with_new_key(name="limited", limits={"allowed_models": [name]})
    assert limited.chat(model=name).status_code == 502
    for _ in ("moved", "ejected"):
        events = events_of(tenant.chat(model=name, stream=True).text)
        assert ({one["model"] for one in events}, events[-1]["saltgate"]["cost"]) == ({spare}, "0.000202")
    moved, ejected = tenant.records()[1], tenant.records()[0]
    assert (moved["model"], moved["trace"]["requested_model"], len(attempts(moved))) == (spare, name, 2)
    assert (ejected["model"], ejected["trace"]["requested_model"]) == (spare, name)
    other = catalog.new_tenant(models=[name, spare])
    response = other.post("/responses", json={"model": name, "input": "Hi", "max_output_tokens": 16})
    assert response.json()["model"] == spare


def test_a_fallback_that_the_credit_does_not_cover_is_skipped(catalog, mocks):
    dear, cheap = catalog.add(mocks[1]), catalog.add(mocks[2])
    name = catalog.add(mocks[0], fallbacks=[dear, cheap])
    tenant, mocks[0].script = catalog.new_tenant(models=[name, cheap], credit="0.01"), failing
    catalog.create("/prices", model=dear, tenant_id=tenant.id, per_million=RATES | {"output": "5000"})
    assert [tenant.chat(model=name).json()["model"] for _ in range(5)] == [cheap] * 5  # ejected after three
    assert (mocks[1].calls, tenant.balance()) == ([], "0.00989")


def test_an_alert_says_why_a_whole_model_is_down(catalog):
    name = catalog.add(SimpleNamespace(url=f"http://127.0.0.1:{free_port()}/v1"), wait=False)
    wait_for(lambda: sorted(catalog.alerts_of(name)) == [("member.down", "a"), ("model.down", None)])
    assert catalog.model(name)["status"] == "down"
    [alert] = [
        one for one in catalog.receiver.alerts if (one["type"], one["data"]["model"]) == ("model.down", name)
    ]
    assert alert["data"]["cause"].startswith("a: cannot connect")
    assert catalog.metrics()["saltgate_member_up", "a", name] == 0
