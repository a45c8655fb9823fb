"""Each format of tool calls, streamed through each SDK and sent back with its results."""

from dataclasses import replace

import pytest

from tests.support.dialects import Ask, Call, Result, Text, Tool
from tests.support.families import FAMILIES, SCHEMA
from tests.support.reciter import HARMONY, HARMONY_SCRIPT, RECITED_FAMILIES, WEATHER

TOOLS = [Tool("weather", SCHEMA), Tool("weather_map", SCHEMA, strict=True)]


@pytest.fixture
def customer(gateway):
    return gateway.new_tenant(models=(*RECITED_FAMILIES, HARMONY))


def test_calls_are_streamed_and_can_be_answered(dialect):
    for name in RECITED_FAMILIES:
        family, ask = FAMILIES[name], Ask(model=name, system=[Text("Be brief.")], tools=TOOLS, max_tokens=50)
        answer = dialect.ask(ask, stream=True)
        assert (answer.text, answer.calls, answer.stop) == (family.text, family.calls, "tool_calls")
        assert answer.output == len(family.script) + 1  # so the grammar never overruled the model

        calls = [Call(one, *call) for one, call in zip(answer.call_ids, answer.calls, strict=True)]
        results = [Result(one, "Snow.", "5m") for one in answer.call_ids]
        again = replace(ask, turns=[*ask.turns, ("assistant", calls), ("user", [*results, Text("And now?")])])
        first, second = (dialect.ask(again, stream=False) for _ in range(2))
        assert (first.calls, second.read >= first.written > 0, second.written) == (family.calls, True, 0)


def test_harmonys_channels_come_apart_and_every_token_is_billed(dialect):
    ask = Ask(model=HARMONY, tools=[WEATHER], max_tokens=50)
    answer = dialect.ask(ask, stream=True)
    calls = [("weather", {"city": "Oslo"})]
    assert (answer.reasoning, answer.text, answer.calls) == ("One city.", "Let me look.", calls)
    assert (answer.stop, answer.output) == ("tool_calls", len(HARMONY_SCRIPT) + 1)

    [call_id] = answer.call_ids
    turns = [
        ("assistant", [Text(answer.text), Call(call_id, *calls[0])]),
        ("user", [Result(call_id, "Snow.")]),
    ]
    assert dialect.ask(replace(ask, turns=[*ask.turns, *turns]), stream=False).calls == calls
