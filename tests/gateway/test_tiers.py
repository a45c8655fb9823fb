from concurrent.futures import ThreadPoolExecutor

from harness.checkpoints import END
from harness.programs import wait_for
from tests.support.server import MODEL, code_of, events_of, serve_tiny


def test_a_tier_that_is_not_on_sale_is_refused(server):
    tenant = server.new_tenant(price={"tier_multipliers": {"flex": None}})
    assert code_of(tenant.chat(service_tier="flex")) == (400, "tier_not_offered")
    assert code_of(tenant.chat(service_tier="batch")) == (400, "invalid_value")
    assert tenant.records() == []


def test_a_hold_is_at_the_tiers_price(server):
    tenant, asked = (
        server.new_tenant(credit="0.00003"),
        {"prompt": [1] * 10, "max_tokens": 4, "ignore_eos": True},
    )
    assert tenant.complete(**asked, service_tier="priority").status_code == 402
    assert [tenant.complete(**asked, service_tier="flex").status_code for _ in range(3)] == [200, 200, 402]
    assert tenant.balance() == "0"


def test_reserved_tokens_are_free_as_far_as_they_go_and_the_rest_is_paid_for(server):
    plan = server.create("/plans", name="Sure", reserved_tokens_per_minute=100, reservation_fee="30")
    tenant, asked = (
        server.new_tenant(plan_id=plan["id"]),
        {"prompt": [1] * 10, "max_tokens": 10, "ignore_eos": True},
    )
    assert tenant.complete(**asked, service_tier="default").json()["service_tier"] == "default"
    assert tenant.complete(**asked | {"prompt": []}).status_code == 400
    with ThreadPoolExecutor(8) as pool:
        replies = [one.json() for one in pool.map(lambda _: tenant.complete(**asked), range(8))]
    served = sorted((one["service_tier"], one["saltgate"]["cost"]) for one in replies)
    assert served == [("default", "0.00006")] * 3 + [("scale", "0")] * 5
    assert tenant.complete(**asked, service_tier="priority").json()["service_tier"] == "priority"
    [use] = tenant.get("/account/reservations").json()["data"]
    assert (use["used_tokens"], use["overflow_tokens"]) == (100, 100)
    assert server.admin("GET", f"/tenants/{tenant.id}/reservations").json()["data"][0]["used_tokens"] == 100


def test_a_prepaid_tenant_that_owes_the_fee_gets_no_reserved_tokens(server):
    plan = server.create("/plans", name="Dear", reserved_tokens_per_minute=100, reservation_fee="1000000000")
    tenant = server.new_tenant(plan_id=plan["id"], credit="0.01")
    assert tenant.complete().json()["service_tier"] == "scale"
    server.admin("POST", f"/invoices/{server.create('/invoices', tenant_id=tenant.id)['id']}/finalize")
    assert code_of(tenant.complete()) == (402, "insufficient_credit")
    tenant.credit(tenant.balance().removeprefix("-"))
    assert tenant.complete().json()["service_tier"] == "scale"


def test_a_reply_that_could_outgrow_the_reservation_is_not_reserved(server):
    plan = server.create("/plans", name="Sure", reserved_tokens_per_minute=1500)
    tenant = server.new_tenant(plan_id=plan["id"])
    replies = (
        tenant.chat(max_tokens=most, logit_bias={END: 100}).json() for most in (None, 1600, 1400, 1400)
    )
    assert [one["service_tier"] for one in replies] == ["default", "default", "scale", "scale"]


def test_a_request_that_is_refused_uses_none_of_the_reservation(server):
    plan = server.create("/plans", name="Sure", reserved_tokens_per_minute=20)
    tenant, asked = server.new_tenant(plan_id=plan["id"]), {"prompt": [1] * 10, "max_tokens": 10}
    assert tenant.with_new_key(limits={"tokens_per_minute": 5}).complete(**asked).status_code in (
        400,
        413,
        429,
    )
    assert tenant.complete(**asked).json()["service_tier"] == "scale"


def test_speculation_is_counted_and_rejected_drafts_are_not_billed(server, tenant):
    before = server.metrics().get(("saltgate_accepted_tokens_total", MODEL), 0)
    asked = {"prompt": "Once", "max_tokens": 40, "temperature": 0, "ignore_eos": True}
    first, second = (tenant.complete(**asked).json() for _ in range(2))
    assert (first["choices"], first["usage"]) == (second["choices"], second["usage"])
    assert first["saltgate"]["cost"] == second["saltgate"]["cost"] == "0.000204"
    counts = [one["saltgate"]["speculation"] for one in (first, second)]
    assert counts[1]["drafted"] >= counts[1]["accepted"] > 20 > counts[0]["accepted"]
    assert [record["speculation"] for record in tenant.records()] == counts[::-1]
    assert server.new_tenant().complete(**asked).json()["saltgate"]["speculation"] == counts[0]
    wanted = before + 2 * counts[0]["accepted"] + counts[1]["accepted"]
    wait_for(lambda: server.metrics().get(("saltgate_accepted_tokens_total", MODEL), 0) >= wanted)


def test_a_request_that_would_be_late_is_refused_with_retry_after_and_costs_nothing(tmp_path, tiny_model):
    options = "--first-token-target-ms", 1, "--max-num-seqs", 1, "--speculative", "off"
    with serve_tiny(tmp_path, tiny_model, *options) as server:
        tenant = server.new_tenant()
        with tenant.stream(max_tokens=2000, ignore_eos=True, n=64) as running:
            lines = running.iter_lines()
            assert events_of(next(lines))
            refusals = [tenant.chat(), tenant.chat(stream=True)]
        assert [(*code_of(one), int(one.headers["retry-after"]) >= 1) for one in refusals] == [
            (503, "overloaded", True)
        ] * 2
        assert [one["cost"] for one in tenant.records() if one["error"] == "overloaded"] == ["0", "0"]
