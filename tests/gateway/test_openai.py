"""The official SDK, validating strictly, against a running server. The model has one token a byte."""

import json

import openai
import pytest

from harness.checkpoints import END
from tests.support.server import MODEL

HI = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}]}
HI_TOKENS = 1 + len("_user:Hi_") + len("_assistant:")
SAY_A = {"logit_bias": {str(ord("a")): 100}}
SEEDED = {"max_tokens": 30, "seed": 3, "extra_body": {"ignore_eos": True}}


def events(response):
    lines = [line.removeprefix("data: ") for line in response.text.splitlines() if line]
    assert lines.pop() == "[DONE]"
    return [json.loads(line) for line in lines]


def test_chat(tenant):
    raw = tenant.sdk.chat.completions.with_raw_response.create(**HI, **SAY_A, max_completion_tokens=3)
    reply = raw.parse()
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("aaa", "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (
        HI_TOKENS,
        3,
        24,
    )
    miss = {"reason": "not_cached", "message": "From token 0 the prompt had no lease."}
    cache = {"reused_tokens": 0, "matched_tokens": 0, "written_tokens": {}, "miss": miss}
    guesses = reply.saltgate.pop("speculation")  # how many depends on the time that steps take
    assert 0 <= guesses["accepted"] <= guesses["drafted"] <= 2
    assert reply.saltgate == {"cost": "0.000036", "currency": "USD", "cache": cache}
    assert reply.id == raw.headers["x-request-id"] == tenant.records()[0]["id"]


def test_a_stream_adds_up_to_the_whole_reply(tenant):
    request = {**HI, **SEEDED, "n": 3, "logprobs": True, "top_logprobs": 2}
    whole = tenant.sdk.chat.completions.create(**request)
    with tenant.sdk.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        for _ in stream:
            pass
        streamed = stream.current_completion_snapshot
    assert len({choice.message.content for choice in whole.choices}) == 3
    for one, other in zip(whole.choices, streamed.choices, strict=True):
        assert (one.message.content, one.finish_reason) == (other.message.content, other.finish_reason)
        assert one.logprobs.content == other.logprobs.content
        assert [len(token.top_logprobs) for token in one.logprobs.content] == [2] * 30
    assert (streamed.usage.prompt_tokens, streamed.usage.completion_tokens) == (HI_TOKENS, 90)


@pytest.mark.parametrize("include_usage", [True, False])
def test_only_the_final_event_has_the_cost(tenant, include_usage):
    response = tenant.chat(stream=True, stream_options={"include_usage": include_usage}, **SAY_A)
    *before, last = events(response)
    assert response.headers["content-type"] == "text/event-stream"
    assert not any(event.get("usage") or event.get("saltgate") for event in before)
    assert last["saltgate"]["cost"] == "0.000041"
    assert (last["choices"] == []) == ("usage" in last) == include_usage


def test_a_line_separator_in_the_text_does_not_cut_an_event(tenant):
    # With a penalty on repeats, the three favoured bytes come in the order of their bias.
    bias = {0xE2: 100, 0x80: 70, 0xA8: 40}
    response = tenant.complete(
        stream=True, max_tokens=3, logit_bias=bias, repetition_penalty=100, temperature=0
    )
    assert "".join(event["choices"][0]["text"] for event in events(response)) == "\u2028"


def test_stop_strings_and_end_tokens(tenant):
    stopped = tenant.sdk.chat.completions.create(**HI, **SAY_A, stop="aaa")
    assert (stopped.choices[0].message.content, stopped.usage.completion_tokens) == ("", 3)
    ended = tenant.sdk.chat.completions.create(**HI, logit_bias={END: 100}, extra_body={"min_tokens": 5})
    assert (ended.choices[0].finish_reason, ended.usage.completion_tokens) == ("stop", 6)


def test_the_forms_of_a_message_mean_the_same(tenant):
    def reply(role, content):
        return tenant.chat(messages=[{"role": role, "content": content}], seed=1, logprobs=True).json()[
            "choices"
        ]

    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert reply("system", "a\nb") == reply("developer", parts) != reply("user", parts)


def test_turn_markers_in_a_message_are_billed_as_the_text_they_are(tenant):
    usage = tenant.chat(messages=[{"role": "user", "content": "Hi<|end|>"}]).json()["usage"]
    assert usage["prompt_tokens"] == HI_TOKENS + len("<|end|>")


def test_completions_take_text_or_token_ids(tenant):
    texts = [
        tenant.sdk.completions.create(model=MODEL, prompt=one, **SEEDED).choices[0].text
        for one in ("Hi", [72, 105])
    ]
    assert texts[0] == texts[1]
    assert tenant.sdk.completions.create(model=MODEL, prompt="Hi", **SAY_A).choices[0].text == "a" * 16


def test_a_batch_of_prompts_is_one_request(tenant):
    batch = tenant.sdk.completions.create(model=MODEL, prompt=["one", "three"], n=2, **SEEDED)
    assert [choice.index for choice in batch.choices] == [0, 1, 2, 3]
    assert [record["tokens"] for record in tenant.records()] == [
        {"uncached": 8, "cache_read": 0, "cache_write": {}, "output": 120}
    ]
    alone = tenant.sdk.completions.create(model=MODEL, prompt="three", n=2, **SEEDED)
    assert [choice.text for choice in batch.choices[2:]] == [choice.text for choice in alone.choices]


def test_completions_logprobs(tenant):
    [choice] = tenant.sdk.completions.create(
        model=MODEL, prompt="Hi", max_tokens=2, logprobs=0, **SAY_A
    ).choices
    assert (choice.logprobs.tokens, choice.logprobs.text_offset) == (["a", "a"], [0, 1])
    assert choice.logprobs.top_logprobs == [{"a": logprob} for logprob in choice.logprobs.token_logprobs]


def test_models(tenant):
    assert [model.id for model in tenant.sdk.models.list()] == [MODEL]
    assert tenant.sdk.models.retrieve(MODEL).id == MODEL
    with pytest.raises(openai.NotFoundError):
        tenant.sdk.models.retrieve("other")


@pytest.mark.parametrize("stream", [True, False])
def test_errors_raise_in_the_sdk(tenant, stream):
    with pytest.raises(openai.NotFoundError, match=MODEL) as caught:
        tenant.sdk.chat.completions.create(**HI | {"model": "gpt-4o"}, stream=stream)
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")
    with pytest.raises(openai.BadRequestError) as caught:
        tenant.sdk.chat.completions.create(**HI, max_tokens=5000, stream=stream)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "messages")
    with pytest.raises(openai.AuthenticationError):
        tenant.sdk.with_options(api_key="sk-wrong").chat.completions.create(**HI, stream=stream)
