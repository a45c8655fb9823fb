"""SmolLM3 and Granite behind a server with default settings, through the SDKs."""

import json
from typing import Literal

import pytest
from pydantic import BaseModel

from harness.checkpoints import GRANITE, SMOL_3B
from tests.support.oracle import PROSE
from tests.support.server import MODEL, Server

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "get_temperature", "description": "Get the current temperature in a city."}
QUESTION = {"role": "user", "content": "What is the temperature in Oslo right now?"}
RESULT = '{"celsius": 23}'
NO_REASONING = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture(scope="module", params=[GRANITE, SMOL_3B])
def model(request):
    return request.param


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    options = "--model", model, "--served-model-name", MODEL, "--kv-cache-tokens", 8192
    with Server(tmp_path_factory.mktemp("server"), *options) as server:
        yield server
        assert "Traceback" not in server.output


@pytest.fixture
def reasoner(model, tenant):
    if model != SMOL_3B:
        pytest.skip("this model does not reason")
    return tenant


def chat(tenant, content, **options):
    options = {"max_tokens": 100, "temperature": 0, "extra_body": NO_REASONING} | options
    return tenant.sdk.chat.completions.parse(
        model=MODEL, messages=[{"role": "user", "content": content}], **options
    )


def test_a_tool_loop_through_chat_completions(tenant):
    tools, messages = [{"type": "function", "function": TOOL | {"parameters": PARAMETERS}}], [QUESTION]
    options = {"model": MODEL, "tools": tools, "temperature": 0, "max_tokens": 600}
    first = tenant.sdk.chat.completions.create(messages=messages, **options).choices[0]
    [call] = first.message.tool_calls
    assert (first.finish_reason, call.function.name) == ("tool_calls", TOOL["name"])
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    with tenant.sdk.chat.completions.stream(messages=messages, **options) as stream:
        last = stream.get_final_completion().choices[0]
    assert (last.finish_reason, "23" in last.message.content) == ("stop", True)


def test_a_tool_loop_through_messages(tenant):
    options = {"model": MODEL, "tools": [TOOL | {"input_schema": PARAMETERS}], "max_tokens": 600}
    options["extra_body"], messages = {"temperature": 0}, [QUESTION]
    with tenant.anthropic.messages.stream(messages=messages, **options) as stream:
        first = stream.get_final_message()
    call = first.content[-1]
    assert (first.stop_reason, call.name, call.input) == ("tool_use", TOOL["name"], {"city": "Oslo"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    last = tenant.anthropic.messages.create(messages=messages, **options)
    assert (last.stop_reason, "23" in last.content[-1].text) == ("end_turn", True)


def test_reasoning_comes_apart_from_the_answer_and_ends_at_its_budget(reasoner):
    reply = reasoner.sdk.responses.create(
        model=MODEL,
        input="What is 6 times 7? Reply with the number alone.",
        temperature=0,
        max_output_tokens=200,
        extra_body={"thinking_token_budget": 40},
    )
    assert [item.type for item in reply.output] == ["reasoning", "message"]
    assert 30 < reply.usage.output_tokens_details.reasoning_tokens <= 43
    assert "42" in reply.output_text
    assert "think>" not in reply.output_text


class Capital(BaseModel):
    city: str
    continent: Literal["Africa", "Asia", "Europe"]


def test_a_schema(tenant):
    reply = chat(tenant, "What is the capital of Kenya? Reply in JSON.", response_format=Capital)
    assert reply.choices[0].message.parsed == Capital(city="Nairobi", continent="Africa")


def test_a_lease_is_written_and_read_and_changes_no_reply(tenant):
    system = [{"type": "text", "text": PROSE[:1200], "cache_control": {"type": "ephemeral"}}]
    messages = [{"role": "user", "content": "What is that text about?"}]
    first, second = (
        tenant.anthropic.messages.create(
            model=MODEL, system=system, messages=messages, max_tokens=16, extra_body={"temperature": 0}
        )
        for _ in range(2)
    )
    assert 200 < first.usage.cache_creation_input_tokens <= second.usage.cache_read_input_tokens
    assert second.saltgate["cache"]["reused_tokens"] >= first.usage.cache_creation_input_tokens
    assert first.content == second.content


def test_a_quotation_is_drafted(tenant):
    text = " ".join(PROSE.split()[:60])
    prompt = f"{text}\n\n{text}\n\nThe town"
    reply = tenant.sdk.completions.create(model=MODEL, prompt=prompt, max_tokens=48, temperature=0)
    assert text.startswith(f"The town{reply.choices[0].text}")
    assert reply.saltgate["speculation"]["accepted"] > 48 / 3
