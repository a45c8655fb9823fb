import asyncio
from datetime import UTC, datetime, timedelta

import anthropic
import pytest

from harness.checkpoints import CONTEXT
from saltgate.billing.prices.tokens import Tokens
from saltgate.engine.text.parts import ReplyPart
from saltgate.gateway.backends.output import Output
from saltgate.gateway.dialects.anthropic.answer import message_events
from saltgate.gateway.dialects.anthropic.call import MessagesCall
from saltgate.gateway.inference.reply import Reply
from tests.support.reciter import RECITER, SERVED, WEATHER
from tests.support.server import MODEL, bearer, events_of

HI = {"model": MODEL, "max_tokens": 4, "messages": [{"role": "user", "content": "Hi"}]}
EPHEMERAL = {"type": "ephemeral"}
TOOLS = [{"name": "weather", "input_schema": WEATHER.schema}]


def texts(*texts, **last):
    return [{"type": "text", "text": text} | (last if text is texts[-1] else {}) for text in texts]


@pytest.mark.parametrize("version", ["2023-06-01", "2026-10-21"])
def test_either_header_with_either_version(gateway, customer, version):
    key = {"x-api-key": customer.secret}
    for headers in (
        key,
        bearer(customer.secret),
        key | bearer("none"),
        {"x-api-key": "none"} | bearer(customer.secret),
    ):
        response = gateway.http.post(
            "/v1/messages", json=HI, headers=headers | {"anthropic-version": version}
        )
        assert response.headers["request-id"] == response.json()["id"].replace("msg_", "req_")


def test_max_tokens_0_writes_the_prefix_that_a_top_level_marker_ends(customer):
    api, ask = (
        customer.anthropic.messages,
        HI | {"system": "a" * 100, "cache_control": EPHEMERAL | {"ttl": "1h"}},
    )
    warmed = api.create(**ask | {"max_tokens": 0})
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)
    assert warmed.usage.cache_creation.ephemeral_1h_input_tokens == 112
    assert api.create(**ask).usage.cache_read_input_tokens >= 112
    with pytest.raises(anthropic.BadRequestError, match="cannot go with a stream"):
        api.create(**ask | {"max_tokens": 0}, stream=True)


def test_what_an_agent_sends_is_taken_and_its_conversations_share_a_prefix(customer):
    def ask(conversation):
        return customer.anthropic.beta.messages.create(
            model=MODEL,
            max_tokens=32_000,
            betas=["made-up-2027-01-01"],
            system=texts(
                f"x-anthropic-billing-header: cch={conversation};", "a" * 100, cache_control=EPHEMERAL
            ),
            messages=[
                *HI["messages"],
                {"role": "system", "content": []},
                {"role": "system", "content": "More."},
            ],
            tools=[TOOLS[0] | {"strict": True, "defer_loading": True}],
            thinking={"type": "adaptive"},
            context_management={"edits": [{"type": "clear_thinking_20251015"}]},
            output_config={"effort": "high"},
            metadata={"user_id": "u"},
            extra_body={"logit_bias": {"258": 100}},
            timeout=60,
        ).usage

    first, second = ask("one"), ask("two")
    assert second.cache_read_input_tokens >= first.cache_creation_input_tokens > 400
    assert second.cache_creation_input_tokens == 0


def test_stop_reasons(customer):
    api = customer.anthropic.messages
    stopped = api.create(**HI | {"model": RECITER, "max_tokens": 50}, stop_sequences=["never", "look"])
    assert (stopped.stop_reason, stopped.stop_sequence, stopped.content[1].text) == (
        "stop_sequence",
        "look",
        "Let me ",
    )
    full = api.create(**HI | {"max_tokens": 500, "system": "a" * 2000}, extra_body={"ignore_eos": True})
    assert full.stop_reason == "model_context_window_exceeded"
    assert full.usage.input_tokens + full.usage.output_tokens == CONTEXT
    cut = api.create(**HI | {"model": RECITER, "max_tokens": 5}, tools=TOOLS)
    assert (cut.stop_reason, cut.content[-1].input) == ("max_tokens", {})


def test_a_reply_sent_back_a_prefill_and_hidden_thinking(customer):
    api, ask = customer.anthropic.messages, HI | {"model": RECITER, "max_tokens": 50, "tools": TOOLS}
    reply = api.create(**ask, thinking={"type": "adaptive", "display": "omitted"})
    assert (reply.content[0].thinking, reply.usage.output_tokens_details.thinking_tokens) == ("", 3)
    results = [{"type": "tool_result", "tool_use_id": one.id, "is_error": True} for one in reply.content[2:]]
    history = [
        *HI["messages"],
        {"role": "assistant", "content": reply.content},
        {"role": "user", "content": results},
    ]
    assert api.create(**ask | {"messages": history}).stop_reason == "tool_use"
    begun = [*HI["messages"], {"role": "assistant", "content": "Well.\n\nLet me look.\n"}]
    assert [block.type for block in api.create(**ask | {"messages": begun}).content] == ["tool_use"] * 2


def test_count_tokens_is_free_exact_and_goes_past_the_context(customer):
    api, ask = customer.anthropic.messages, {"model": MODEL, "messages": HI["messages"], "tools": TOOLS}
    counted = api.count_tokens(**ask).input_tokens
    assert api.count_tokens(**ask, system="a" * 9000).input_tokens == counted + 9002
    assert customer.records() == []
    assert api.create(**ask, max_tokens=1).usage.input_tokens == counted


def test_models_and_rate_headers(gateway):
    client = gateway.new_tenant(limits={"requests_per_minute": 5, "tokens_per_minute": 900}).anthropic
    assert [model.id for model in client.models.list(limit=2)] == SERVED
    assert client.models.retrieve(MODEL).max_input_tokens == CONTEXT
    with pytest.raises(anthropic.NotFoundError) as raised:
        client.models.retrieve("other")
    assert raised.value.body["error"]["type"] == "not_found_error"
    headers = client.messages.with_raw_response.create(**HI).headers
    told = [
        headers[f"anthropic-ratelimit-{name}"]
        for name in ("requests-limit", "requests-remaining", "tokens-limit")
    ]
    assert told == ["5", "4", "900"]
    reset = datetime.fromisoformat(headers["anthropic-ratelimit-tokens-reset"])
    assert datetime.now(UTC) < reset <= datetime.now(UTC) + timedelta(seconds=61)


def test_the_split_by_ttl_is_in_message_start(customer):
    system = [
        *texts("a" * 60, cache_control=EPHEMERAL | {"ttl": "1h"}),
        *texts("b" * 60, cache_control=EPHEMERAL),
    ]
    start = events_of(customer.post("/messages", json=HI | {"system": system, "stream": True}).text)[0]
    split = {"ephemeral_1h_input_tokens": 64, "ephemeral_5m_input_tokens": 64}
    assert start["message"]["usage"]["cache_creation"] == split


async def test_a_silent_stream_gets_pings_before_and_after_its_start():
    reply = Reply("req_1", MODEL, datetime.now(UTC), 1)
    events = message_events(MessagesCall.parse(HI), reply, 0.01)

    async def kinds(batches):
        return [one["type"] for _ in range(batches) for one in await asyncio.wait_for(anext(events), 20)]

    assert await kinds(2) == ["ping"] * 2
    reply.start(Tokens(1))
    assert await kinds(2) == ["message_start", "ping"]
    reply.put(Output(0, [ReplyPart("text", "a")]))
    assert (await kinds(2))[:3] == ["content_block_start", "content_block_delta", "ping"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]}, "no images"),
        (
            {
                "tools": [{"type": "web_search_20250305", "name": "web_search"}],
                "tool_choice": {"type": "tool", "name": "web_search"},
            },
            "no hosted",
        ),
        ({"container": "c"}, "'container' is not supported"),
        ({"max_tokens": None}, "'max_tokens' is required"),
        ({"system": "a" * 3000}, "prompt is too long"),
        ({"system": texts("a", cache_control=EPHEMERAL) * 4, "cache_control": EPHEMERAL}, "marks 5"),
        ({"system": texts("a", cache_control=EPHEMERAL), "cache_control": {"ttl": "1h"}}, "Longer TTLs"),
        ({"stop_sequences": ["a"] * 257}, "'stop_sequences'"),
    ],
)
def test_refusals(customer, fields, words):
    response = customer.post("/messages", json=HI | fields)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")
    assert words in response.json()["error"]["message"]
