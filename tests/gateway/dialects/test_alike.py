"""What holds in every dialect, through its own SDK."""

import json
from dataclasses import replace
from decimal import Decimal
from functools import partial
from itertools import islice, permutations

import jsonschema
import pytest

from harness.programs import wait_for
from tests.support.dialects import DIALECTS, Ask, Call, Result, Text, Tool
from tests.support.reciter import MODELS, RECITED, RECITER, UPSTREAM, WEATHER
from tests.support.server import bearer

streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])

EXACT = {"temperature": 0, "ignore_eos": True}
CHOOSE = {
    "type": "object",
    "properties": {"side": {"enum": ["left", "right"]}, "sure": {"type": "boolean"}},
    "required": ["side", "sure"],
    "additionalProperties": False,
}
CONVERSATION = Ask(
    tools=[replace(WEATHER, ttl="1h")],
    system=[Text("Be brief. " * 9), Text("Be <|end|> kind. " * 5, "1h")],
    turns=[
        ("user", [Text("How is the weather in Zürich? 🌦")]),
        (
            "assistant",
            [Text("A moment."), Call("a", "weather", {"city": "Zürich"}), Call("b", "weather", {})],
        ),
        ("user", [Result("a", "Snow."), Result("b", "No city was given.", "5m"), Text("Thanks. And now?")]),
    ],
    max_tokens=12,
)
ENDLESS = Ask(max_tokens=1900, extra={"ignore_eos": True, "logit_bias": {"97": 100}})


def test_one_conversation_gives_the_same_text_classes_and_cost_in_all(gateway, monkeypatch):
    cold, warm = [], []
    for dialect in DIALECTS:
        for stream in (False, True):
            client = dialect(tenant := gateway.new_tenant(), monkeypatch)
            cold.append(client.ask(CONVERSATION, stream))
            warm.append(client.ask(CONVERSATION, stream))
            for answer, record in zip((warm[-1], cold[-1]), tenant.records(), strict=True):
                assert answer.cost == record["cost"]
                assert answer.writes in (None, record["tokens"]["cache_write"])
    assert cold == [cold[0]] * 10
    assert warm == [warm[0]] * 10
    assert cold[0].text
    assert (cold[0].read, cold[-1].writes.keys(), warm[0].written) == (0, {"1h", "5m"}, 0)
    assert warm[0].read >= cold[0].written


def test_a_lease_written_in_one_is_read_in_each_other(gateway, monkeypatch):
    tenant = gateway.new_tenant()
    for number, (writer, reader) in enumerate(permutations(DIALECTS, 2)):
        ask = replace(CONVERSATION, extra={"cache_salt": str(number)}, max_tokens=1)
        written = writer(tenant, monkeypatch).ask(ask, stream=False).written
        answer = reader(tenant, monkeypatch).ask(ask, stream=True)
        assert answer.read >= written > 800
        assert answer.written == 0  # a marked token that no lease covered would be a write


@streamed_or_not
def test_the_worked_bills(dialect, stream):
    def of_1000_tokens(*blocks, max_tokens):
        """The template puts 7 tokens before the text and 2 after it, and a line break between blocks."""
        rest = 1000 - 9 - sum(len(block.text) + 1 for block in blocks)
        return Ask([("user", [*blocks, Text("?" * rest)])], model=RECITER, max_tokens=max_tokens, extra=EXACT)

    dialect.ask(of_1000_tokens(Text("a" * 889, "5m"), Text("first"), max_tokens=1), stream)
    answer = dialect.ask(of_1000_tokens(Text("a" * 889, "5m"), Text("again"), max_tokens=10), stream)
    assert (answer.uncached, answer.read, answer.written, answer.cost) == (104, 896, 0, "0.0002436")

    answer = dialect.ask(of_1000_tokens(Text("b" * 393, "1h"), Text("c" * 591, "5m"), max_tokens=1), stream)
    assert (answer.uncached, answer.written) == (8, 992)
    assert answer.writes in (None, {"1h": 400, "5m": 592})
    assert Decimal(answer.cost) == Decimal("0.001548") + Decimal("0.000005")  # with the one token of output


def test_tools_are_cached_without_the_system_text_that_follows(dialect):
    tools = [replace(WEATHER, ttl="5m")]
    written = dialect.ask(Ask(tools=tools, system=[Text("One.")]), stream=False).written
    answer = dialect.ask(Ask(tools=tools, system=[Text("Another.")]), stream=False)
    assert (answer.read >= written > 150, answer.written) == (True, 0)


@streamed_or_not
def test_reasoning_text_and_parallel_calls_each_go_to_their_field(dialect, stream):
    answer = dialect.ask(Ask(model=RECITER, tools=[WEATHER], max_tokens=50), stream)
    assert (answer.reasoning, answer.text, answer.calls, answer.stop) == (*RECITED, "tool_calls")
    assert (len(set(answer.call_ids)), answer.output) == (2, 8)


@streamed_or_not
def test_a_random_model_is_held_to_the_tool_that_is_chosen(dialect, stream):
    ask = Ask(tools=[WEATHER, Tool("choose", CHOOSE)], choice="choose", max_tokens=200)
    answer = dialect.ask(ask, stream)
    [(name, arguments)] = answer.calls
    assert (name, answer.text, answer.stop) == ("choose", "", "tool_calls")
    jsonschema.validate(arguments, CHOOSE)

    ending = {"temperature": 0, "logit_bias": {"258": 100}}
    answer = dialect.ask(
        Ask(tools=[Tool("choose", CHOOSE)], choice="required", max_tokens=200, extra=ending), stream
    )
    assert [name for name, _ in answer.calls] == ["choose"]


@streamed_or_not
def test_a_random_model_is_held_to_a_schema_though_it_favours_whitespace(dialect, stream):
    spaces = {"logit_bias": dict.fromkeys(("9", "10", "13", "32"), 100)}
    answer = dialect.ask(Ask(schema=CHOOSE, max_tokens=40, extra=spaces), stream)
    assert answer.stop == "stop"
    jsonschema.validate(json.loads(answer.text), CHOOSE)


def test_a_schema_that_cannot_be_enforced_is_refused_with_its_cause(dialect, customer):
    unique = {"type": "object", "properties": {"all": {"type": "array", "uniqueItems": True}}}
    for ask in (Ask(schema=unique), Ask(tools=[WEATHER, Tool("f", unique, strict=True)])):
        with pytest.raises(
            dialect.error, match=r"The schema in .*(chema|tools\[1\]).* cannot be enforced.*uniqueItems"
        ):
            dialect.ask(ask, stream=True)
    assert customer.records() == []


@streamed_or_not
def test_an_upstreams_reasoning_and_calls_are_passed_on(dialect, upstream, stream):
    def calls(index, **fields):
        return {"tool_calls": [{"index": index, **fields}]}

    deltas = [
        {"reasoning_content": "Two "},
        {"reasoning_content": "cities."},
        {"content": "Let me look."},
        calls(0, id="x", function={"name": "weather"}),
        calls(0, function={"arguments": '{"city": '}),
        calls(0, function={"arguments": '"Paris"}'}),
        {"content": "\n"},
        calls(1, id="y", function={"name": "weather", "arguments": '{"city": "Zürich"}'}),
    ]
    upstream.script = lambda call: [
        *({"choices": [{"delta": delta}]} for delta in deltas),
        {"choices": [{"delta": {}, "finish_reason": "tool_calls"}]},
        {
            "choices": [],
            "usage": {
                "prompt_tokens": 1000,
                "completion_tokens": 10,
                "prompt_tokens_details": {"cached_tokens": 896},
            },
        },
    ]
    turns = [
        ("user", [Text("Hi")]),
        ("assistant", [Call("a", "weather", {"city": "Bern"})]),
        ("user", [Result("a", "Fog")]),
    ]
    answer = dialect.ask(Ask(turns, tools=[WEATHER], choice="weather", model=UPSTREAM, max_tokens=50), stream)
    assert (answer.reasoning, answer.text, answer.calls, answer.stop) == (*RECITED, "tool_calls")
    assert (answer.uncached, answer.read, answer.cost) == (104, 896, "0.0002436")
    sent = upstream.calls[0].body
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Bern"}'}}
    assert sent["messages"][1:] == [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Fog", "tool_call_id": "a", "name": "weather"},
    ]
    assert sent["tools"][0]["function"]["parameters"] == WEATHER.schema
    assert sent["tool_choice"] == {"type": "function", "function": {"name": "weather"}}


def test_a_client_that_leaves_stops_generation_and_leaves_one_record(dialect, customer):
    events = dialect.events(ENDLESS)
    assert len(list(islice(events, 6))) == 6
    events.close()
    [record] = wait_for(customer.records)
    assert record["status"] == "cancelled"
    assert 0 < record["tokens"]["output"] < ENDLESS.max_tokens
    assert Decimal(record["cost"]) > 0


def test_an_engine_that_dies_raises_in_each_sdk_and_costs_nothing(gateway, monkeypatch):
    tenant = gateway.new_tenant(models=MODELS)
    engines = gateway.children("saltgate.engine.process")
    clients = [dialect(tenant, monkeypatch) for dialect in DIALECTS]
    streams = []
    for client in clients:
        for engine in engines:
            engine.resume()
        streams.append(iter(client.events(ENDLESS)))
        assert len(list(islice(streams[-1], 6))) == 6
        for engine in engines:
            engine.suspend()  # so that no reply ends before all have begun
    for engine in engines:
        engine.kill()
    for client, events in zip(clients, streams, strict=True):
        with pytest.raises(client.error, match=r"engine stopped\. This request costs nothing"):
            list(events)
    assert [(record["status"], record["cost"]) for record in tenant.records()] == [("failed", "0")] * 5
    readiness = partial(gateway.http.get, "/health/ready", headers=bearer(gateway.admin_key))
    wait_for(lambda: set(readiness().json()["models"].values()) == {"ready"}, 120)


def test_limits_are_told_in_each_dialects_own_error(gateway, monkeypatch):
    def refusal(client, **ask):
        with pytest.raises(client.error) as raised:
            client.ask(Ask(**ask), stream=True)
        if isinstance(response := raised.value.response, dict):
            return response["ResponseMetadata"]["HTTPStatusCode"], response["Error"]["Code"]
        return response.status_code, response.json()["error"]["type"]

    openai = ["invalid_request_error", "insufficient_quota", "invalid_request_error", "rate_limit_error"]
    anthropic = ["authentication_error", "billing_error", "not_found_error", "rate_limit_error"]
    bedrock = [
        f"{name}Exception"
        for name in ("AccessDenied", "ServiceQuotaExceeded", "ResourceNotFound", "Throttling")
    ]
    for dialect, names in zip(DIALECTS, [openai, openai, anthropic, bedrock, bedrock], strict=True):
        limited = gateway.new_tenant(limits={"requests_per_minute": 1})
        dialect(limited, monkeypatch).ask(Ask(), stream=False)
        found = [
            refusal(dialect(replace(limited, secret="sk-sg-wrong"), monkeypatch)),
            refusal(dialect(gateway.new_tenant(credit="0.000001"), monkeypatch)),
            refusal(dialect(limited, monkeypatch), model="missing/model"),
            refusal(dialect(limited, monkeypatch)),
        ]
        assert found == list(zip([403 if names is bedrock else 401, 402, 404, 429], names, strict=True))
