"""Schemas that are hard on the compiler, and calls at their edges."""

import json

import jsonschema

from tests.support.reciter import RECITER, UPSTREAM, WEATHER
from tests.support.server import code_of

LOOKS_AHEAD = {"type": "object", "properties": {"a": {"type": "string", "pattern": "(?=a)"}}}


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
    [choice] = customer.chat(**offering(LOOKS_AHEAD), **forced | {"max_tokens": 60}).json()["choices"]
    assert choice["message"]["reasoning_content"] == "Two cities."
    refused = customer.chat(**offering(LOOKS_AHEAD, strict=True), **forced).json()["error"]
    assert (refused["param"], "look-ahead" in refused["message"]) == ("tools[0].function.parameters", True)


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
    reply = customer.chat(model=UPSTREAM, reasoning_effort="none", **answering(LOOKS_AHEAD))
    assert reply.json()["choices"][0]["finish_reason"] == "content_filter"
    sent = upstream.calls[0].body
    assert sent["response_format"]["json_schema"]["schema"] == LOOKS_AHEAD
    assert sent["chat_template_kwargs"] == {"enable_thinking": False}
    upstream.script = lambda call: [call.piece("a", "stop", stop_reason="END")]
    messages = [{"role": "user", "content": "Hi"}]
    stopped = customer.anthropic.messages.create(
        model=UPSTREAM, max_tokens=5, messages=messages, stop_sequences=["END"]
    )
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "END")
