"""Schemas that are hard on the compiler, and calls at their edges."""

import json

import jsonschema

from tests.support.reciter import RECITER, UPSTREAM, WEATHER
from tests.support.server import MODEL, bearer, code_of

REFERS_BACK = {"type": "object", "properties": {"a": {"type": "string", "pattern": r"(a)\1"}}}


def answering(schema, **options):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": schema, **options}}
    }


def offering(schema, **options):
    return {"tools": [{"type": "function", "function": {"name": "weather", "parameters": schema, **options}}]}


def test_a_schema_nested_30_deep_is_answered(customer):
    schema = {"type": "boolean"}
    for _ in range(30):
        schema = {"type": "array", "minItems": 1, "maxItems": 1, "items": schema}
    [choice] = customer.chat(**answering(schema), max_tokens=100).json()["choices"]
    jsonschema.validate(json.loads(choice["message"]["content"]), schema)


def test_loose_schemas_are_enforced_as_far_as_they_can_be(customer):
    unique = {"type": "array", "uniqueItems": True, "maxItems": 0}
    assert code_of(customer.chat(**answering(unique))) == (400, "invalid_json_schema")
    assert customer.chat(**answering(unique, strict=False)).json()["choices"][0]["message"]["content"] == "[]"
    forced = {"model": RECITER, "tool_choice": "required", "max_tokens": 50, "temperature": 0}
    [choice] = customer.chat(**offering(REFERS_BACK), **forced | {"max_tokens": 60}).json()["choices"]
    assert choice["message"]["reasoning_content"] == "Two cities."
    refused = customer.chat(**offering(REFERS_BACK, strict=True), **forced).json()["error"]
    assert refused["param"] == "tools[0].function.parameters"
    assert "'pattern' at 'properties.a.pattern' has a back-reference" in refused["message"]


def test_a_pattern_with_look_around_is_enforced(customer):
    schema = {"type": "string", "pattern": r"^(?!a)\b[ab](?<!c)$"}
    assert (
        customer.chat(**answering(schema), max_tokens=9).json()["choices"][0]["message"]["content"] == '"b"'
    )


def test_one_call_at_a_time_and_none_at_all(customer):
    def message(**fields):
        body = offering(WEATHER.schema) | {"model": RECITER, "max_tokens": 60, "temperature": 0}
        return customer.chat(**body, **fields).json()["choices"][0]["message"]

    assert [len(message(parallel_tool_calls=many)["tool_calls"]) for many in (True, False)] == [2, 1]
    refrained = message(tool_choice="none")
    assert ("tool_calls" in refrained, "<tool_call>" in refrained["content"]) == (False, False)


def test_a_call_that_was_cut_short_can_be_sent_back(customer):
    ask = offering(WEATHER.schema) | {"model": RECITER}
    [choice] = customer.chat(**ask, max_tokens=5).json()["choices"]
    [call] = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], call["function"]["arguments"]) == ("length", '{"city": "Par')
    result = {"role": "tool", "tool_call_id": call["id"], "content": "That is not JSON."}
    assert customer.chat(**ask, messages=[choice["message"], result]).status_code == 200


def test_an_upstream_gets_the_format_and_its_endings_are_passed_on(customer, upstream):
    upstream.script = lambda call: [call.piece("a", "content_filter")]
    reply = customer.chat(model=UPSTREAM, reasoning_effort="none", **answering(REFERS_BACK))
    assert reply.json()["choices"][0]["finish_reason"] == "content_filter"
    sent = upstream.calls[0].body
    assert sent["response_format"]["json_schema"]["schema"] == REFERS_BACK
    assert sent["chat_template_kwargs"] == {"enable_thinking": False}
    upstream.script = lambda call: [call.piece("a", "stop", stop_reason="END")]
    messages = [{"role": "user", "content": "Hi"}]
    stopped = customer.anthropic.messages.create(
        model=UPSTREAM, max_tokens=5, messages=messages, stop_sequences=["END"]
    )
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "END")


def test_what_would_not_hold_is_refused(customer):
    for schema, cause in (({"enum": [2**60 + 1]}, "rounded"), ({"minProperties": 3}, "may repeat")):
        error = customer.chat(**answering({"properties": {"a": schema}})).json()["error"]
        assert (error["code"], cause in error["message"]) == ("invalid_json_schema", True)
    assert customer.chat(**answering({}), stop_token_ids=[5]).json()["error"]["param"] == "stop_token_ids"
    refused = customer.post("/images/generations", json={})
    assert "no images" in refused.json()["error"]["message"]
    assert (refused.status_code, refused.headers["connection"]) == (400, "close")  # its body was not read


def test_a_tool_that_cannot_be_enforced_leaves_the_others_enforced(customer):
    sides = {"properties": {"side": {"enum": ["left", "right"]}}, "required": ["side"]}
    tools = [
        {"type": "function", "function": {"name": "a" * size, "parameters": schema}}
        for size, schema in ((1, sides), (2, REFERS_BACK))
    ]
    only_a = {str(ord('"')): 100}  # it ends the name as soon as it may
    [choice] = customer.chat(
        tools=tools, tool_choice="required", parallel_tool_calls=False, logit_bias=only_a, max_tokens=99
    ).json()["choices"]
    assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"])["side"] in (
        "left",
        "right",
    )


def test_converse_honours_or_refuses_what_would_change_its_reply(customer):
    def converse(**fields):
        body = {"messages": [{"role": "user", "content": [{"text": "Hi"}]}]} | fields
        return customer.server.http.post(
            f"/model/{MODEL}/converse", json=body, headers=bearer(customer.secret)
        )

    fields = {"output_config": {"format": {"type": "json_schema", "schema": {"const": 7}}}}
    assert converse(additionalModelRequestFields=fields).json()["output"]["message"]["content"] == [
        {"text": "7"}
    ]
    assert converse(inferenceConfig={"max_tokens": 1}).status_code == 400
    turns = [{"role": role, "content": [{"text": "Hi"}]} for role in ("user", "assistant")]
    assert "no content" in converse(messages=[*turns, {"role": "user", "content": []}]).text
