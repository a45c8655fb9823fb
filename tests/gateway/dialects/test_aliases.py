"""An alias is another name on the way in, and nothing else."""

import json

from harness.programs import wait_for
from tests.support.console import new_user
from tests.support.dialects import Ask, Text
from tests.support.reciter import ALIAS, SERVED, UPSTREAM, UPSTREAM_ALIAS
from tests.support.server import MODEL, RATES, code_of

HI = [{"role": "user", "content": "Hi"}]


def test_both_names_share_one_lease_and_one_bill(dialect, customer):
    system = [Text("Be brief. " * 20, ttl="5m")]
    written = dialect.ask(Ask(model=ALIAS, system=system), stream=True).written
    again = dialect.ask(Ask(model=MODEL, system=system), stream=False)
    assert again.read >= written > again.written == 0
    assert [record["model"] for record in customer.records()] == [MODEL, MODEL]


def test_the_other_routes_take_it_and_answer_with_the_served_name(customer, upstream, monkeypatch):
    assert customer.complete(model=ALIAS).json()["model"] == MODEL
    assert customer.chat(model=UPSTREAM_ALIAS).json()["model"] == UPSTREAM
    converse = {"converse": {"messages": [{"role": "user", "content": [{"text": "Hi"}]}]}}
    assert {
        customer.anthropic.messages.count_tokens(model=ALIAS, messages=HI).input_tokens,
        customer.sdk.responses.input_tokens.count(model=ALIAS, input="Hi").input_tokens,
        customer.bedrock(monkeypatch).count_tokens(modelId=ALIAS, input=converse)["inputTokens"],
    } == {customer.chat().json()["usage"]["prompt_tokens"]}

    assert customer.sdk.models.retrieve(ALIAS).id == customer.anthropic.models.retrieve(ALIAS).id == MODEL
    listed = {model.id: model.aliases for model in customer.sdk.models.list()}
    assert listed == {name: [] for name in SERVED} | {MODEL: [ALIAS], UPSTREAM: [UPSTREAM_ALIAS]}
    since = customer.chat(model=ALIAS).json()["created"] - 3600
    usage = customer.get("/organization/usage/completions", start_time=since, models=ALIAS).json()
    assert sum(one["num_model_requests"] for day in usage["data"] for one in day["results"]) == 3


def test_a_batch_and_the_playground_take_it(gateway, customer):
    line = {"custom_id": "a", "body": {"model": ALIAS, "messages": HI, "max_tokens": 2}}
    file = customer.sdk.files.create(file=("in.jsonl", json.dumps(line).encode()), purpose="batch")
    batch = customer.sdk.batches.create(
        input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
    )
    wait_for(lambda: customer.sdk.batches.retrieve(batch.id).status == "completed", seconds=60)
    owner = new_user(gateway)
    page = owner.get("/playground", tenant_id=customer.id, model=UPSTREAM_ALIAS)
    assert f'data-model="{UPSTREAM}"' in page.response.text
    headers = {"x-csrf-token": page.fields["csrf"]}
    assert owner.http.post(f"/tenants/{customer.id}/chat", json=line["body"], headers=headers).is_success
    assert [record["model"] for record in customer.records()] == [MODEL, MODEL]


def test_allowed_models_go_by_the_served_name(customer):
    allowed = customer.with_new_key(limits={"allowed_models": [MODEL]})
    assert allowed.chat(model=ALIAS).is_success
    assert code_of(allowed.chat(model=UPSTREAM_ALIAS)) == (403, "model_not_allowed")
    counted = allowed.post("/responses/input_tokens", json={"model": UPSTREAM_ALIAS, "input": "Hi"})
    assert (counted.status_code, allowed.get(f"/models/{UPSTREAM_ALIAS}").status_code) == (403, 404)


def test_an_operator_who_names_it_is_told_the_served_name(gateway, customer):
    limits, price = {"limits": {"allowed_models": [f" {ALIAS}"]}}, {"model": ALIAS, "per_million": RATES}
    plan = gateway.create("/plans", name="Plain")
    for method, path, body in [
        ("POST", "/prices", price),
        ("POST", "/prices/preview", price),
        ("POST", "/tenants", limits | {"name": "New"}),
        ("PATCH", f"/tenants/{customer.id}", limits),
        ("POST", f"/tenants/{customer.id}/keys", limits),
        ("PATCH", f"/keys/{customer.key_id}", limits),
        ("PATCH", f"/keys/{customer.key_id}", {"limits": {"models": {ALIAS: {"daily_budget": "1"}}}}),
        ("POST", "/plans", limits | {"name": "New"}),
        ("PATCH", f"/plans/{plan['id']}", limits),
    ]:
        response = gateway.admin(method, path, json=body)
        assert (response.status_code, f"is an alias of '{MODEL}'" in response.text) == (400, True), path
    imported = gateway.admin(
        "POST", "/prices/import", content=f"model,input,output,cache_read\n{ALIAS},1,2,1"
    )
    assert (imported.status_code, "is an alias of" in imported.json()["errors"][0]["message"]) == (400, True)
