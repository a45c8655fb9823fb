"""A tool loop through LangChain, the OpenAI Agents SDK and the Vercel AI SDK, in each of their dialects."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.agents import CLIENTS
from tests.support.server import MODEL
from tests.support.sessions import DONE, request_for

pytestmark = pytest.mark.own_network

PROMPT = request_for("weather")


def billed_tokens(tenant):
    tokens = tenant.get("/account/usage").json()["totals"]["tokens"]
    return sum(tokens.pop("cache_write").values()) + sum(tokens.values())


def weather(city: str) -> str:
    """Tells the weather in a city."""
    return f"Fog in {city}"


@pytest.mark.parametrize("dialect", ["chat", "responses", "messages"])
def test_langchain(tenant, dialect):
    from langchain_anthropic import ChatAnthropic
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    url, options = tenant.server.url, {"model": MODEL, "api_key": tenant.secret, "stream_usage": True}
    if dialect == "messages":
        model = ChatAnthropic(base_url=url, **options)
    else:
        model = ChatOpenAI(base_url=f"{url}/v1", use_responses_api=dialect == "responses", **options)
    model = model.bind_tools([weather])
    first, *rest = model.stream([PROMPT])
    asking = sum(rest, first)
    result = tool(weather).invoke(*asking.tool_calls)
    answer = model.invoke([PROMPT, asking, result])
    assert (result.content, answer.text) == ("Fog in Paris", DONE)
    assert sum(one.usage_metadata["total_tokens"] for one in (asking, answer)) == billed_tokens(tenant)


@pytest.mark.parametrize("kind", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
async def test_the_openai_agents_sdk(tenant, kind):
    import agents
    import openai

    agents.set_tracing_disabled(True)
    async with openai.AsyncOpenAI(base_url=f"{tenant.server.url}/v1", api_key=tenant.secret) as client:
        agent = agents.Agent(
            "Forecaster",
            model=getattr(agents, kind)(MODEL, client),
            tools=[agents.function_tool(weather)],
            model_settings=agents.ModelSettings(include_usage=True),
        )
        result = agents.Runner.run_streamed(agent, PROMPT)
        assert [event async for event in result.stream_events()]
    assert (result.final_output, "Fog in Paris" in json.dumps(result.to_input_list())) == (DONE, True)
    assert result.context_wrapper.usage.total_tokens == billed_tokens(tenant)


@pytest.mark.usefixtures("npm_clients")
def test_the_vercel_ai_sdk(tenant):
    env = {"BASE_URL": f"{tenant.server.url}/v1", "API_KEY": tenant.secret, "MODEL": MODEL, "PROMPT": PROMPT}
    printed = subprocess.check_output(
        ["node", "--input-type=module"],
        input=Path(__file__).with_name("vercel.mjs").read_text(),
        cwd=CLIENTS,
        env=env | {"PATH": os.environ["PATH"]},
        text=True,
    )
    endings = [json.loads(line) for line in printed.splitlines() if line.startswith('["')]
    assert [ending[:2] for ending in endings] == [[DONE, ["Paris"]]] * 4
    assert sum(ending[2] for ending in endings) == billed_tokens(tenant)
