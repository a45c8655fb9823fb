"""End users' budgets through the APIs, the command and the portal."""

import json
from concurrent.futures import ThreadPoolExecutor

from click.testing import CliRunner

from harness.programs import wait_for
from saltgate.gateway.cli.main import saltgate
from tests.gateway.test_batches import ended, line, results, submit
from tests.support.commands import answer, said
from tests.support.console import new_user
from tests.support.server import MODEL, bearer

ONE_A_TOKEN = {"input": "0", "cache_read": "0", "output": "1000000"}
ANN = "<blink>ann@example.com"


def call(server, key, method, path="", **body):
    url = f"/v1/account/end-user-budgets{path}"
    return server.http.request(method, url, headers=bearer(key.secret), json=body or None)


def test_a_budget_holds_with_two_workers_and_fifty_requests_at_once(self_service):
    server = self_service.server
    tenant = server.new_tenant(rates=ONE_A_TOKEN)
    first = tenant.chat(user=ANN, max_tokens=1000).json()["usage"]["completion_tokens"]
    path = f"/tenants/{tenant.id}/end-user-budgets"
    server.admin("PATCH", f"{path}/default", json={"monthly_budget": str(11 * first)}).raise_for_status()
    with ThreadPoolExecutor(50) as pool:
        # Requests with no end user are refused by each worker that has heard of the budget.
        wait_for(lambda: {one.status_code for one in pool.map(lambda _: tenant.chat(), range(50))} == {400})
        replies = pool.map(lambda _: tenant.chat(user=ANN, max_tokens=first), range(50))
        assert sorted(one.status_code for one in replies) == [200] * 10 + [402] * 40
    [use] = server.admin("GET", f"{path}/spending").json()["data"]
    assert (use["end_user"], use["spent"], use["left"]) == (ANN, str(11 * first), "0")
    assert ANN not in server.output


def test_only_a_management_key_sets_budgets_and_every_dialect_and_a_batch_obeys_them(server):
    tenant = server.new_tenant(rates=ONE_A_TOKEN)
    manager, stranger = (one.with_new_key(management=True) for one in (tenant, server.new_tenant()))
    budget = call(server, manager, "POST", end_user=ANN, monthly_budget="4").json()
    for method, path in (("POST", ""), ("PATCH", "/default"), ("DELETE", f"/{budget['id']}")):
        assert call(server, tenant, method, path, monthly_budget="99").status_code == 403
    assert call(server, stranger, "DELETE", f"/{budget['id']}").status_code == 404
    for bad in ({"end_user": ""}, {"end_user": "(others)"}, {"monthly_budget": "-1"}):
        assert (
            call(server, manager, "POST", **{"end_user": "x", "monthly_budget": "1"} | bad).status_code == 400
        )

    lines = [line(str(n), prompt="Hi", max_tokens=2, ignore_eos=True, user=ANN) for n in range(7)]
    batch = ended(tenant, submit(tenant, lines))  # at half price
    refused = json.dumps(results(tenant, batch.error_file_id))
    assert (batch.request_counts.completed, refused.count("end_user_budget_exceeded")) == (4, 3)
    [use] = call(server, tenant, "GET").json()["data"]
    assert (use["budget_id"], use["spent"], use["left"]) == (budget["id"], "4", "0")

    chat = {"max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}], "metadata": {"user_id": ANN}}
    invoke = chat | {"anthropic_version": "bedrock-2023-05-31"}
    openai, anthropic, bedrock = replies = (
        tenant.chat(user=ANN),
        tenant.post("/messages", json=chat | {"model": MODEL}),
        server.http.post(f"/model/{MODEL}/invoke", json=invoke, headers=bearer(tenant.secret)),
    )
    assert all(one.status_code == 402 and "this end user's monthly budget" in one.text for one in replies)
    assert openai.json()["error"]["code"] == "end_user_budget_exceeded"
    assert anthropic.json()["error"]["type"] == "billing_error"
    assert bedrock.headers["x-amzn-errortype"].startswith("ServiceQuotaExceeded")
    call(server, manager, "DELETE", f"/{budget['id']}").raise_for_status()
    call(server, manager, "PATCH", "/default", monthly_budget="1000").raise_for_status()
    wait_for(lambda: tenant.chat(user=ANN).status_code == 200 and tenant.chat().status_code == 400)


def test_the_portal_and_the_command_set_show_and_remove_budgets(server, tenant):
    def run(command, *arguments):
        line = ["end-user-budgets", command, tenant.id, *arguments, *server.store_options]
        return CliRunner().invoke(saltgate, line)

    owner, page = new_user(server, "owner", tenant.id), f"/tenants/{tenant.id}/budgets"
    tenant.chat(user=ANN).raise_for_status()
    assert "name no end user will be refused" in owner.submit(f"{page}/default", monthly_budget="5").text
    owner.do(f"{page}/default", monthly_budget="5")
    shown = owner.do(f"{page}/set", end_user=ANN, monthly_budget="7")
    [use] = answer(run("list"))
    assert (f"{ANN} has 7.00 USD a month" in shown.text, "blink" in shown.tags) == (True, False)
    assert {"5", "7", use["spent"], use["left"]} <= set(shown.figures)
    owner.do(f"{page}/{use['budget_id']}/remove")
    assert [(one["budget_id"], one["monthly_budget"]) for one in answer(run("spending"))] == [(None, "5")]
    assert answer(run("set", ANN, "none"))["monthly_budget"] is None
    assert "No limit" in owner.get(page, end_user=ANN).text
    answer(run("remove", ANN))
    assert "no budget of its own" in said(run("remove", ANN), 1)
    changed = answer(run("default", "--monthly-budget", "none", "--allow-no-end-user", "true"))
    assert changed == answer(run("default")) == {"monthly_budget": None, "allow_no_end_user": True}
