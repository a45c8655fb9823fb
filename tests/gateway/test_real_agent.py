"""SmolLM2-135M behind a real server: too small to be clever, so only the grammar keeps it right."""

import asyncio
import json
from typing import Literal

import jsonschema
import openai
import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, UsageLimits
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from harness.checkpoints import SMOL_135M
from tests.support.schemas import SCHEMAS
from tests.support.server import MODEL, serve_tiny

pytestmark = pytest.mark.real_model


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    with serve_tiny(tmp_path_factory.mktemp("smol"), SMOL_135M, "--kv-cache-tokens", 32_768) as server:
        yield server.new_tenant()


async def test_fifty_schemas(smol):
    async def answer(question, schema):
        reply = await client.chat.completions.create(
            model=MODEL,
            messages=[{"role": "user", "content": question}],
            response_format={"type": "json_schema", "json_schema": {"name": "it", "schema": schema}},
            max_tokens=150,
            temperature=0,
        )
        return reply.choices[0]

    async with openai.AsyncOpenAI(base_url=f"{smol.server.url}/v1", api_key=smol.secret) as client:
        choices = await asyncio.gather(*(answer(*pair) for pair in SCHEMAS.items()))
    unfinished = {}
    for (question, schema), choice in zip(SCHEMAS.items(), choices, strict=True):
        if choice.finish_reason == "stop":
            jsonschema.validate(
                json.loads(choice.message.content), schema, format_checker=jsonschema.FormatChecker()
            )
        else:
            unfinished[question] = choice.message.content
    assert len(SCHEMAS) == 50
    assert len(unfinished) <= 5, unfinished


class Forecast(BaseModel):
    sky: Literal["sunny", "rainy", "snowy"]


@pytest.mark.parametrize("kind", [OpenAIChatModel, OpenAIResponsesModel, AnthropicModel])
async def test_pydantic_ai_completes_a_tool_loop(smol, kind):
    if kind is AnthropicModel:
        provider = AnthropicProvider(base_url=smol.server.url, api_key=smol.secret)
    else:
        provider = OpenAIProvider(base_url=f"{smol.server.url}/v1", api_key=smol.secret)
    greedy = {"min_p": 1}  # Pydantic AI drops `temperature` for Anthropic
    settings = {"max_tokens": 100, "extra_body": greedy, "parallel_tool_calls": False}
    agent = Agent(kind(MODEL, provider=provider), output_type=Forecast, model_settings=settings)
    asked = []

    @agent.tool_plain(prepare=lambda context, tool: None if asked else tool)
    def get_weather(city: Literal["Oslo", "Paris", "Rome"]) -> str:
        """Get the weather in a city."""
        asked.append(city)
        return f"It is snowy in {city}."

    async with agent:
        result = await agent.run("Get the weather in Paris.", usage_limits=UsageLimits(request_limit=4))
    assert (asked, result.output) == (["Paris"], Forecast(sky="snowy"))
