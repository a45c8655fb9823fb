import json
import sqlite3
from contextlib import closing

import openai
import pydantic
import pytest

from harness.programs import wait_for
from tests.support.reciter import RECITER, WEATHER
from tests.support.server import MODEL, RATES, code_of, serve_upstream

TOOLS = [{"type": "function", "name": "weather", "parameters": WEATHER.schema}]
SHORT = {"model": MODEL, "max_output_tokens": 6, "temperature": 0, "extra_body": {"logit_bias": {"97": 100}}}


def test_a_stream_has_its_events_in_order_and_ends_in_what_is_stored(customer):
    with customer.sdk.responses.stream(model=RECITER, input="Weather?", tools=TOOLS) as stream:
        kinds = [event.type.removeprefix("response.") for event in stream]
        response = stream.get_final_response()

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def text(name):
        return item("content_part.added", f"{name}.delta", f"{name}.done", "content_part.done")

    call = item(*["function_call_arguments.delta"] * 2, "function_call_arguments.done")
    assert kinds == [
        "created",
        "in_progress",
        *text("reasoning_text"),
        *text("output_text"),
        *call,
        *call,
        "completed",
    ]
    assert response.usage.output_tokens_details.reasoning_tokens == 3
    stored = customer.sdk.responses.retrieve(response.id)
    assert [one.id for one in stored.output] == [one.id for one in response.output]
    assert (stored.output_text, stored.usage, stored.store) == ("Let me look.", response.usage, True)
    assert customer.records()[0]["id"] == response.id.replace("resp_", "req_")


def test_a_tool_loop_is_the_same_prompt_by_id_by_reference_and_spelled_out(customer):
    api, ask = customer.sdk.responses, {"model": RECITER, "tools": TOOLS}
    first = api.create(**ask, input="Weather?", instructions="Not carried over.")
    results = [
        {"type": "function_call_output", "call_id": one.call_id, "output": "Sun"} for one in first.output[2:]
    ]
    question = [{"role": "user", "content": "Weather?"}]
    references = [{"type": "item_reference", "id": one.id} for one in first.output]
    ways = [
        {"previous_response_id": first.id, "input": results},
        {"input": [*question, *references, *results]},
        {"input": [*question, *first.output, *results]},
    ]
    counts = [api.input_tokens.count(**ask, **way).input_tokens for way in ways]
    usages = [api.create(**ask, **way).usage for way in ways]
    assert counts == [usage.input_tokens for usage in usages] == [counts[0]] * 3
    assert [usage.input_tokens - usage.input_tokens_details.cached_tokens <= 16 for usage in usages] == [
        False,
        True,
        True,
    ]


def test_stored_responses_are_a_tenants_own_and_can_be_deleted(server, tenant):
    api, stranger = tenant.sdk.responses, server.new_tenant().sdk.responses
    first = api.create(**SHORT, input="One\0", metadata={"topic": "é"})
    second = api.create(**SHORT, input="Two", previous_response_id=first.id)
    assert (first.status, first.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert api.retrieve(first.id) == first

    def is_gone_for(client):
        for attempt in (
            lambda: client.retrieve(first.id),
            lambda: client.delete(first.id),
            lambda: client.input_items.list(first.id),
            lambda: client.create(**SHORT, input="x", previous_response_id=first.id),
            lambda: client.create(**SHORT, input=[{"type": "item_reference", "id": first.output[0].id}]),
        ):
            with pytest.raises(openai.NotFoundError):
                attempt()

    is_gone_for(stranger)
    api.delete(first.id)
    is_gone_for(api)
    items = list(api.input_items.list(second.id, limit=2, order="asc"))
    assert [(one.role, one.content[0].text) for one in items] == [
        ("user", "One\0"),
        ("assistant", "a" * 6),
        ("user", "Two"),
    ]
    with pytest.raises(openai.NotFoundError):
        api.retrieve(api.create(**SHORT, input="Secret", store=False).id)


def test_a_response_expires_and_is_swept_and_the_operator_may_store_none(tmp_path, upstream):
    body = {"model": MODEL, "input": "Hi", "max_output_tokens": 2}

    def sql(statement):
        with closing(sqlite3.connect(tmp_path / "data/saltgate.db")) as database, database:
            return database.execute(statement).fetchall()

    with serve_upstream(tmp_path, upstream, "--response-days", 2) as server:
        tenant = server.new_tenant()
        path = "/responses/" + tenant.post("/responses", json=body).json()["id"]
        assert sql("SELECT round(julianday(expires_at) - julianday('now'), 1) FROM stored_responses") == [
            (2,)
        ]
        sql("UPDATE stored_responses SET expires_at = datetime('now', '-1 second')")
        assert code_of(tenant.get(path)) == (404, "not_found")
    with serve_upstream(tmp_path, upstream, "--response-days", 0, admin_key=server.admin_key) as server:
        assert server.new_tenant().post("/responses", json=body).json()["store"] is False
        wait_for(lambda: sql("SELECT id FROM stored_responses") == [])


def test_prewarm_and_the_implicit_breakpoint_split_by_ttl(gateway):
    rates = RATES | {"cache_write": {"30m": "1.25", "720m": "2.5"}}
    api = gateway.new_tenant(rates=rates, price={"implicit_ttl": "30m"}).sdk.responses
    marked = {
        "type": "input_text",
        "text": "a" * 57,
        "prompt_cache_breakpoint": {"mode": "explicit", "ttl": "12h"},
    }
    ask = {
        "model": MODEL,
        "input": [{"role": "user", "content": [marked, {"type": "input_text", "text": "b" * 30}]}],
    }
    with api.stream(**ask, prompt_cache_options={"prewarm": True}) as stream:
        warmed = stream.get_final_response()
    assert (warmed.status, warmed.output, warmed.usage.output_tokens) == ("completed", [], 0)
    split = warmed.usage.input_tokens_details.cache_write_tokens_details
    assert (split.ttl_12h_tokens, split.ttl_30m_tokens) == (64, 32)
    again = api.create(**ask, max_output_tokens=1, prompt_cache_options={"comparison_response_id": warmed.id})
    assert (again.usage.input_tokens_details.cached_tokens, again.prompt_cache_diagnostics.type) == (
        96,
        "unavailable",
    )


def test_the_sdks_parse_helpers(customer):
    class Verdict(pydantic.BaseModel):
        fine: bool

    ask = {"model": MODEL, "temperature": 0}
    assert isinstance(
        customer.sdk.responses.parse(**ask, input="?", text_format=Verdict).output_parsed, Verdict
    )
    messages = [{"role": "user", "content": "?"}]
    chat = customer.sdk.chat.completions.parse(**ask, messages=messages, response_format=Verdict, n=2)
    assert [type(choice.message.parsed) for choice in chat.choices] == [Verdict] * 2
    message = customer.anthropic.messages.parse(
        model=MODEL, max_tokens=50, messages=messages, output_format=Verdict
    )
    assert isinstance(message.parsed_output, Verdict)


def test_a_repeat_with_an_idempotency_key_has_the_same_calls(customer):
    body, headers = {"model": RECITER, "input": "?", "tools": TOOLS}, {"idempotency-key": "k"}
    first = customer.post("/responses", json=body, headers=headers)
    again = customer.post("/responses", json=body | {"stream": True}, headers=headers)
    assert json.loads(again.text.rpartition("data: ")[2])["response"] == first.json()
    assert len(customer.records()) == 1


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0]",
            "no images",
        ),
        ({"input": [{"type": "compaction_trigger"}]}, "input[0].type", "not supported"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice", "no hosted"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "no hosted"),
        (
            {"tool_choice": {"type": "function", "name": "f"}, "tools": TOOLS},
            "tool_choice",
            "not a given tool",
        ),
        ({"tools": TOOLS * 2}, "tools[1].name", "earlier tool"),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "input[0].call_id", "required"),
        ({"input": []}, "input", "1 to 10,000"),
        ({"input": "a" * 3000}, "input", "context length"),
        ({"background": True}, "background", "not supported"),
        ({"text": {"format": {"type": "json_object"}}, "ignore_eos": True}, "ignore_eos", "cannot go with"),
    ],
)
def test_refusals_name_the_field(customer, fields, param, words):
    response = customer.post("/responses", json={"model": MODEL, "input": "Hi"} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"], words in error["message"]) == (400, param, True), error


def test_a_repeat_does_not_bring_back_what_was_deleted(customer):
    def create(**fields):
        return customer.sdk.responses.create(model=MODEL, max_output_tokens=1, **fields)

    once = {"input": "Hi", "extra_headers": {"Idempotency-Key": "once"}}
    first = create(**once)
    [item] = customer.sdk.responses.input_items.list(first.id).data
    assert (
        create(input=[{"type": "item_reference", "id": item.id}]).usage.input_tokens
        == first.usage.input_tokens
    )
    customer.sdk.responses.delete(first.id)
    assert (create(**once).id, customer.get(f"/responses/{first.id}").status_code) == (first.id, 404)
