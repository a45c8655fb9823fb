import asyncio
import json

import pytest

from saltgate.engine.grammar.parts import Part
from saltgate.engine.grammar.source import Grammar, grammar_for_constraint, grammars_for
from saltgate.engine.sampling_params import OutputConstraint
from saltgate.engine.text.chat import Chat, Tool, ToolChoice
from saltgate.engine.text.formats import ReplyLayout
from saltgate.gateway.errors import ApiError
from saltgate.gateway.fairness.queues import WorkQueues
from saltgate.gateway.fairness.requester import Requester
from saltgate.gateway.inference.grammars import GrammarTrials


def grammar(schema):
    return grammar_for_constraint(OutputConstraint("json", schema, "format"))


FINE = grammar({"type": "integer"})
CHAIN = {f"d{n}": {"items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(8000)}
DEEP = {"$ref": "#/$defs/d0", "$defs": CHAIN | {"d8000": {}}}
OVERFLOWS_THE_STACK = grammar(DEEP)
WIDE = {"properties": {f"p{n}": {"type": "string", "pattern": f"^x{n}\\p{{L}}+$"} for n in range(1500)}}
TAKES_LONG = Grammar.of(Part("slow", "format", [f"slow: {f' %json {json.dumps(WIDE)}' * 100}"]))


@pytest.fixture
async def trials():
    yield (trials := GrammarTrials())
    await trials.close()


@pytest.mark.parametrize("hard", [OVERFLOWS_THE_STACK, TAKES_LONG], ids=["crash", "time"])
async def test_a_schema_that_defeats_the_compiler_is_refused_and_the_next_is_served(trials, hard):
    with pytest.raises(ApiError, match=r"'format' cannot be enforced: .* more than 2 seconds") as raised:
        await trials.choose([hard])
    assert raised.value.status == 400
    assert await trials.choose([FINE]) == FINE


async def test_a_tool_that_defeats_the_compiler_is_given_up_alone(trials):
    tools = [Tool(name, None, schema, False, name) for name, schema in (("a", {}), ("b", DEEP), ("c", {}))]
    chosen = await trials.choose(
        grammars_for(Chat([], tools=tools, tool_choice=ToolChoice("required")), ReplyLayout())
    )
    assert [(one.param, "nested too deeply" in one.reason) for one in chosen.ignored] == [("b", True)]


async def test_a_tenants_slow_schemas_hold_up_no_other_tenant(trials):
    queues = WorkQueues()

    def choose(tenant, one):
        return Requester(queues, tenant, queues.for_prompts).run(trials.choose([one]))

    slow = [asyncio.create_task(choose("a", TAKES_LONG)) for _ in range(5)]
    await asyncio.sleep(0)
    assert await choose("b", FINE) == FINE
    assert not slow[3].done()
    for task in slow:
        task.cancel()
    await asyncio.wait(slow)
