"""OpenAI's freeform tools, namespaces and tool search."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from saltgate.gateway.dialects.openai.freeform import InputReader
from tests.support.reciter import UPSTREAM
from tests.support.server import MODEL, events_of

PATCH = '*** "é" \\ 🌊\nend'
CUSTOM = {"type": "custom", "name": "patch"}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
FILES = {
    "type": "namespace",
    "name": "files",
    "description": "Files.",
    "tools": [{"type": "function", "name": "read"}, CUSTOM],
}


def calling(*calls):
    pieces = [
        {"index": index, "function": function}
        for index, (name, arguments) in enumerate(calls)
        for function in [
            {"name": name},
            *({"arguments": one} for one in re.findall(".{1,3}", json.dumps(arguments))),
        ]
    ]
    return lambda _: [{"choices": [{"delta": {"tool_calls": [piece]}}]} for piece in pieces]


@settings(max_examples=200)
@given(st.text(), st.booleans(), st.integers(1, 5))
def test_the_input_comes_out_of_its_arguments_however_they_are_cut(text, is_ascii, size):
    reader, arguments = InputReader(), json.dumps({"input": text}, ensure_ascii=is_ascii)
    pieces = [reader.read(arguments[start : start + size]) for start in range(0, len(arguments), size)]
    assert ("".join(pieces), reader.rest()) == (text, "")


@pytest.mark.parametrize(
    "arguments", ['{"patch": "x"}', '{"note": 1, "input": "x"}', '"x"', "x", '{"input": "x']
)
def test_other_arguments_give_what_text_they_have(arguments):
    assert InputReader.whole(arguments) == "x"


def test_responses_gives_each_call_as_its_tool_was_offered_and_takes_it_back(customer, upstream):
    calls = [("files__patch", {"input": PATCH}), ("read", {"a": 1}), ("tool_search", {"query": "q"})]
    upstream.script, api, ask = (
        calling(*calls),
        customer.sdk.responses,
        {"model": UPSTREAM, "tools": [FILES, SEARCH]},
    )
    with api.stream(**ask, input="Hi") as stream:
        deltas = [one.delta for one in stream if one.type == "response.custom_tool_call_input.delta"]
        patch, read, search = (response := stream.get_final_response()).output
    assert (patch.type, patch.namespace, patch.name, patch.input, "".join(deltas)) == (
        "custom_tool_call",
        "files",
        "patch",
        PATCH,
        PATCH,
    )
    assert (read.namespace, read.name, search.type, search.arguments) == (
        "files",
        "read",
        "tool_search_call",
        {"query": "q"},
    )

    results = [
        {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Done"},
        {"type": "function_call_output", "call_id": read.call_id, "output": "Text"},
        {"type": "tool_search_output", "call_id": search.call_id, "tools": [FILES, CUSTOM]},
    ]
    upstream.script = calling(("patch", {"input": "x"}))
    second = api.create(**ask, previous_response_id=response.id, input=results)
    api.create(**ask, input=[{"role": "user", "content": "Hi"}, *response.output, *results])
    stored, spelled = (call.body for call in upstream.calls[1:])
    assert stored == spelled
    assert [one["function"]["name"] for one in stored["tools"]] == [
        "files__read",
        "files__patch",
        "tool_search",
        "patch",
    ]
    assert json.loads(stored["messages"][1]["tool_calls"][0]["function"]["arguments"]) == {"input": PATCH}
    assert (second.output[0].type, second.output[0].namespace) == ("custom_tool_call", None)
    kinds = [
        one["type"] for one in customer.get(f"/responses/{second.id}/input_items", order="asc").json()["data"]
    ]
    assert kinds[1:] == [*(one.type for one in response.output), *(one["type"] for one in results)]


def test_chat_has_custom_tools_too(customer, upstream):
    upstream.script = calling(("patch", {"input": PATCH}), ("patch", {"other": "x"}))
    ask = {"model": UPSTREAM, "tools": [{"type": "custom", "custom": {"name": "patch"}}], "max_tokens": 99}
    message = customer.chat(**ask).json()["choices"][0]["message"]
    assert [one["custom"]["input"] for one in message["tool_calls"]] == [PATCH, "x"]
    deltas = [event["choices"][0]["delta"] for event in events_of(customer.chat(**ask, stream=True).text)]
    pieces = [one for delta in deltas for one in delta.get("tool_calls", ())]
    assert [
        "".join(one["custom"]["input"] for one in pieces if one["index"] == index) for index in (0, 1)
    ] == [PATCH, "x"]
    customer.chat(**ask, messages=[{"role": "user", "content": "Hi"}, message]).raise_for_status()
    assert json.loads(upstream.calls[-1].body["messages"][1]["tool_calls"][1]["function"]["arguments"]) == {
        "input": "x"
    }


def test_the_engine_holds_an_input_to_its_regex_and_says_that_it_does_not_to_a_lark_grammar(customer):
    def create(syntax, definition):
        tool = CUSTOM | {"format": {"type": "grammar", "syntax": syntax, "definition": definition}}
        return customer.sdk.responses.create(
            model=MODEL, input="Hi", tools=[tool], tool_choice=CUSTOM, max_output_tokens=80
        )

    assert re.fullmatch("[a-c]{3}|x", create("regex", "[a-c]{3}|x").output[0].input)
    assert [one["param"] for one in create("lark", 'start: "x"').saltgate["ignored"]] == ["tools[0].format"]
