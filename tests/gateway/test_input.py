"""Bodies that are accepted, and those that are refused with their cause."""

import json

import pytest

from harness.checkpoints import VOCAB_SIZE
from tests.support.server import MODEL
from tests.support.sweeps import databases_in_turn

BODY = {"model": MODEL, "prompt": "café", "max_tokens": 2, "temperature": 0}
TEXT = json.dumps(BODY, ensure_ascii=False, indent=2)


def message(**fields):
    return {"messages": [{"role": "user", "content": "Hi"} | fields]}


def refusal(response):
    return response.status_code, response.json()["error"]["param"]


@databases_in_turn
@pytest.mark.parametrize(
    ("content", "content_type"),
    [
        (TEXT.encode(), None),
        (TEXT.encode(), "application/x-www-form-urlencoded"),
        (TEXT.replace("\n", "\r\n").encode("utf-8-sig"), "text/plain"),
        (TEXT.encode("utf-16"), "application/json"),
        (TEXT.encode("cp1252"), "application/json; charset=ISO-8859-1"),
        (
            json.dumps(BODY | {"max_tokens": 2.0, "temperature": "0", "stream": "false"}).encode(),
            "application/json",
        ),
        (
            json.dumps(BODY | {"stop": "", "n": None, "seed": None, "logit_bias": None}).encode(),
            "application/json",
        ),
    ],
    ids=["no type", "curl -d", "Notepad", "UTF-16", "Latin-1", "loose types", "nulls"],
)
def test_bodies_as_people_send_them(tenant, content, content_type):
    response = tenant.post(
        "/completions", content=content, headers={"content-type": content_type} if content_type else {}
    )
    assert response.json()["choices"] == tenant.complete(**BODY).json()["choices"]


def test_harmless_fields_pass(tenant):
    harmless = {"user": "u", "metadata": {"a": "b"}, "store": False, "made_up": [1]}
    neutral = {
        "tools": [],
        "tool_choice": "auto",
        "response_format": {"type": "text"},
        "service_tier": "auto",
    }
    history = [{"role": "assistant", "content": None, "tool_calls": None, "refusal": None, "annotations": []}]
    assert tenant.chat(**harmless, **neutral, messages=history).status_code == 200


@databases_in_turn
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"prompt_cache_retention": "in_memory"}, "prompt_cache_retention"),
        ({"typical_p": 0.5}, "typical_p"),
        ({"echo": True}, "echo"),
        (message(role="function"), "messages[0].role"),
        (message(audio={"id": "1"}), "messages[0].audio"),
        (
            message(content=[{"type": "image_url", "image_url": {"url": "x"}}]),
            "messages[0].content[0].image_url",
        ),
    ],
)
def test_a_field_that_would_change_the_result_is_named(tenant, fields, param):
    response = tenant.chat(**fields)
    assert refusal(response) == (400, param)
    assert response.json()["error"]["code"] == "unsupported_parameter"
    assert param in response.json()["error"]["message"]


@pytest.mark.parametrize("route", ["chat", "complete"])
def test_a_bad_value_is_named_and_costs_nothing(tenant, route):
    bad_values = {
        "model": [None, 7],
        "max_tokens": [-1, 0, 1.5, "many", 10**30],
        "max_completion_tokens": [-1, 10**12],
        "min_tokens": [-1, 5],
        "n": [0, 65],
        "temperature": [-0.1, 2.1, "nan", [1]],
        "top_p": [1.1],
        "top_k": [-2, 10**30],
        "min_p": [2],
        "presence_penalty": [3],
        "repetition_penalty": [0],
        "seed": [2**64],
        "service_tier": ["gold"],
        "stop": [["x"] * 257, "x" * 257, 5],
        "stop_token_ids": [[VOCAB_SIZE], [10**30]],
        "logit_bias": [{"1": 101}, {"-1": 1}, {str(VOCAB_SIZE): 1}, {"word": 1}, {"1": "x"}],
        "cache_salt": ["x" * 1025],
        "prompt_cache_key": ["x" * 1025, 7],
    }
    for param, values in bad_values.items():
        for value in values:
            assert refusal(getattr(tenant, route)(**{param: value})) == (400, param), value
    assert tenant.records() == []


@databases_in_turn
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": "Hi"}, "messages"),
        ({"messages": [{"content": "Hi"}]}, "messages[0].role"),
        (message(role="wizard"), "messages[0].role"),
        (message(content=None), "messages[0].content"),
        (message(content=[{"type": "text"}]), "messages[0].content[0].text"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    ],
)
def test_a_bad_conversation_is_named(tenant, fields, param):
    assert refusal(tenant.chat(**fields)) == (400, param)


@databases_in_turn
@pytest.mark.parametrize(
    "prompt", [None, "", [], [[]], [-1], [VOCAB_SIZE], [10**30], [1, "a"], [1.5], ["a"] * 65]
)
def test_a_bad_prompt_is_named_and_the_next_request_works(tenant, prompt):
    assert refusal(tenant.complete(prompt=prompt)) == (400, "prompt")
    assert tenant.complete().status_code == 200


@databases_in_turn
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "'model' is required"),
        (b"{'model': 'm'}", "not valid JSON"),
        (b'{"temperature": NaN}', "not valid JSON"),
        (b'{"prompt": "\\ud83e"}', "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (TEXT.encode("cp1252"), "not valid UTF-8"),
        (b'{"a":' + b"[" * 64 + b"]" * 64 + b"}", "nested more than 64"),
        (b'{"a":' * 100_000, "nested more than 64"),
        (b'{"prompt":[' + b"[1]," * 300_000 + b"[1]]}", "more than 200,000 opening brackets"),
        (b'{"prompt":[' + b"1," * 2_000_000 + b"1]}", "1,000,000 commas"),
    ],
    ids=range(10),
)
def test_a_bad_body_says_what_is_wrong(tenant, content, cause):
    response = tenant.post("/completions", content=content)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_a_huge_prompt_is_refused_while_a_stream_goes_on(tenant):
    stream = tenant.sdk.chat.completions.create(
        model=MODEL, **message(), max_tokens=500, logit_bias={97: 100}, stream=True
    )
    huge = tenant.chat(**message(content="word " * 1_000_000))
    assert (huge.status_code, huge.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert "".join(chunk.choices[0].delta.content for chunk in stream) == "a" * 500


def test_a_body_over_the_limit_is_refused(tenant):
    response = tenant.complete(prompt="x" * (16 << 20))
    assert (response.status_code, response.json()["error"]["code"]) == (413, "request_too_large")


def test_a_refusal_before_the_body_is_read_says_that_the_connection_ends(server, tenant):
    assert server.http.post("/v1/completions", json=BODY).headers["connection"] == "close"
    assert "connection" not in tenant.complete(n=0).headers
    assert server.http.post("/nowhere", json=BODY).status_code == 404
