"""Usage, errors and calls as real servers send them."""

import json
import time

import pytest

from saltgate.gateway.backends.upstream.refusals import RefusalError
from tests.support.server import code_of, events_of
from tests.support.upstream import Whole, billed

MODEL = "vllm"
HI = {"model": MODEL, "max_tokens": 200, "messages": [{"role": "user", "content": "Hi"}]}
PLAIN = {"prompt_tokens": 100, "completion_tokens": 5}
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture
def upstream(servers):
    return servers[MODEL]


@pytest.fixture
def tenant(new_customer):
    return new_customer(MODEL)


@pytest.mark.parametrize(
    "last",
    [
        {"usage": PLAIN | {"prompt_tokens_details": {"cached_tokens": 80}}},
        {"usage": PLAIN | {"prompt_token_details": {"cached_tokens": 80}, "prompt_tokens_details": None}},
        {"usage": PLAIN | {"prompt_cache_hit_tokens": 80, "prompt_cache_miss_tokens": 20}},
        {"usage": PLAIN | {"num_cached_tokens": 80}},
        {"usage": {"prompt_tokens": 100.0, "total_tokens": "105", "cached_tokens": 80}},
        {"usage": {"input_tokens": 100, "output_tokens": 5, "input_tokens_details": {"cached_tokens": 80}}},
        {"usage": {"input_tokens": 20, "output_tokens": 5, "cache_read_input_tokens": 80}},
        {
            "usage": {
                "prompt_tokens": 20,
                "completion_tokens": 5,
                "cache_read_input_tokens": 80,
                "total_tokens": 105,
            }
        },
        {"x_groq": {"usage": PLAIN | {"cached_tokens": 80}}},
        {"choices": [{"index": None, "finish_reason": "eos", "usage": PLAIN | {"cached_tokens": 80}}]},
        {
            "choices": [{"finish_reason": "stop"}],
            "timings": {"cache_n": 80, "prompt_n": 20, "predicted_n": 5},
        },
    ],
    ids=range(11),
)
def test_each_spelling_of_usage(tenant, upstream, last):
    upstream.script = lambda call: [call.piece("a", None if "choices" in last else "stop"), last]
    tenant.chat(**HI).raise_for_status()
    assert billed(tenant) == ("completed", 20, 80, 5, False)


@pytest.mark.parametrize(
    "usage",
    [
        {"completion_tokens": 5, "total_tokens": 115, "completion_tokens_details": {"reasoning_tokens": 100}},
        {"completion_tokens": 5, "reasoning_tokens": 100},
        {
            "completion_tokens": 105,
            "total_tokens": 115,
            "completion_tokens_details": {"reasoning_tokens": 100},
        },
    ],
    ids=["in the total", "beside the completion", "in the completion"],
)
def test_reasoning_is_billed_once_and_its_count_passed_on(tenant, upstream, usage):
    upstream.script = lambda call: [call.piece("a", "stop"), {"usage": usage | {"prompt_tokens": 10}}]
    chat = events_of(tenant.chat(**HI, stream=True, stream_options={"include_usage": True}).text)[-1]
    assert (chat["saltgate"]["cost"], chat["usage"]["completion_tokens_details"]) == (
        "0.000535",
        {"reasoning_tokens": 100},
    )
    usage = tenant.post("/responses", json={"model": MODEL, "input": "Hi"}).json()["usage"]
    assert (usage["output_tokens"], usage["output_tokens_details"]["reasoning_tokens"]) == (105, 100)


def test_reads_that_only_the_first_chunk_told_of_are_billed_as_reads(tenant, upstream):
    def script(call):
        usage = {"prompt_tokens": 1000, "completion_tokens": 0}
        yield call.piece("") | {"usage": usage | {"prompt_tokens_details": {"cached_tokens": 984}}}
        yield call.piece("a") | {"usage": usage | {"completion_tokens": 1}}
        for _ in range(3000):
            time.sleep(0.01)
            yield b": still here\n\n"

    upstream.script = script
    with tenant.stream(model=MODEL) as response:
        next(response.iter_lines())
    assert billed(tenant) == ("cancelled", 16, 984, 1, False)


def test_a_usage_chunk_for_each_choice_is_added_up(tenant, upstream):
    alone = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 10}}
    upstream.script = lambda call: [call.piece("a", "length", 1), alone, call.piece("a", "length"), alone]
    tenant.chat(**HI, n=2)
    assert billed(tenant) == ("completed", 7, 0, 20, False)


@streamed_or_not
@pytest.mark.parametrize(
    "event",
    [
        {"error": {"message": "bad seed", "code": 400}},
        {"error": {"message": "bad seed", "type": "invalid_request_error", "code": None}},
        {"object": "error", "message": "bad seed", "code": "400"},
        b'error: {"code": 400, "message": "bad seed"}\n\n',
    ],
    ids=range(4),
)
def test_a_refusal_inside_a_stream_is_a_refusal(tenant, upstream, event, stream):
    upstream.script = lambda _: [event]
    response = tenant.chat(**HI, stream=stream)
    assert (response.status_code, response.json()["error"]["message"][-8:], tenant.balance()) == (
        400,
        "bad seed",
        "0",
    )


@pytest.mark.parametrize(
    "error",
    [
        {"message": "This model's maximum context length is 8 tokens. However, your prompt contains 9"},
        {"message": "Input length (9 tokens) exceeds the maximum allowed length (8 tokens)."},
        {"error": {"message": "request (9 tokens) exceeds the available context size (8 tokens)"}},
        {"error": {"message": "No.", "code": "context_length_exceeded"}},
        {"error": "This model's maximum prompt length is 8 but the request contains 9 tokens"},
        [
            {
                "error": {
                    "message": "The input token count (9) exceeds the maximum number of tokens allowed (8)"
                }
            }
        ],
    ],
    ids=range(6),
)
def test_a_prompt_past_the_context_is_told_in_the_words_that_agents_wait_for(tenant, upstream, error):
    upstream.script = lambda _: Whole(400, error)
    assert code_of(tenant.chat(**HI)) == (400, "context_length_exceeded")
    assert tenant.post("/messages", json=HI).json()["error"]["message"].startswith("prompt is too long")


@pytest.mark.parametrize(
    ("answer", "told"),
    [
        (Whole(429, {}, headers={"retry-after": "7"}), (429, "7")),
        (Whole(429, {}, headers={"retry-after": "7", "retry-after-ms": "6100"}), (429, "7")),
        (Whole(503, {}, headers={"retry-after": "Thu, 01 Jan 1998 00:00:00 GMT"}), (503, "1")),
        (Whole(429, {}, headers={"retry-after": "soon"}), (429, "2")),
        (Whole(429, {"error": {"code": "insufficient_quota"}}), (502, None)),
        ([{"error": {"code": 503, "message": "The request queue is full."}}], (503, "2")),
    ],
    ids=range(6),
)
def test_how_long_to_wait_is_passed_on(tenant, upstream, answer, told):
    upstream.script = lambda _: answer
    for response in (tenant.chat(**HI, stream=True), tenant.post("/messages", json=HI)):
        assert (response.status_code, response.headers.get("retry-after")) == told


def test_the_log_has_a_failures_words_and_our_id_but_not_the_prompt(front, tenant, upstream):
    prompt = "The vault's combination is 31 41 59, and it is out of date."
    upstream.script = lambda _: Whole(
        500, {"error": {"message": f"CUDA out of memory, reading {prompt[4:35]}"}}
    )
    response = tenant.chat(**HI | {"messages": [{"role": "user", "content": prompt}]})
    [line] = [one for one in front.logged("upstream failed") if one["id"] == response.headers["x-request-id"]]
    assert (line["said"][:18], "31 41" in front.output, "memory" in response.text) == (
        "CUDA out of memory",
        False,
        False,
    )


def test_a_kept_connection_that_the_server_has_closed_fails_nothing(tenant, upstream):
    upstream.drops_kept_connections = True
    assert [tenant.chat(**HI).status_code for _ in range(20)] == [200] * 20
    assert len(upstream.calls) == 20


def calls(*pieces, reason="tool_calls"):
    deltas = [{"choices": [{"delta": {"tool_calls": [piece]}}]} for piece in pieces]
    return lambda _: [*deltas, {"choices": [{"finish_reason": reason}]}]


@pytest.mark.parametrize("arguments", ['{"x": 1}', {"x": 1}])
def test_a_calls_name_at_one_index_and_its_arguments_at_another(tenant, upstream, arguments):
    upstream.script = calls(
        {"index": 1, "function": {"name": "f"}}, {"index": 0, "function": {"arguments": arguments}}
    )
    [call] = tenant.chat(**HI).json()["choices"][0]["message"]["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("f", {"x": 1})


@pytest.mark.parametrize(("arguments", "max_tokens"), [('{"x": "cu', 200), ("", 1)])
def test_a_call_that_was_cut_ends_the_reply_as_too_long(tenant, upstream, arguments, max_tokens):
    upstream.script, body = (
        calls({"function": {"name": "f", "arguments": arguments}}),
        HI | {"max_tokens": max_tokens},
    )
    assert tenant.chat(**body).json()["choices"][0]["finish_reason"] == "length"
    assert tenant.post("/messages", json=body).json()["stop_reason"] == "max_tokens"


def test_content_in_a_list_and_text_amid_a_calls_pieces(tenant, upstream):
    deltas = [
        {"content": [{"type": "thinking", "thinking": [{"text": "Hm."}]}, {"type": "text", "text": "So."}]},
        {"tool_calls": [{"function": {"name": "f", "arguments": '{"x":'}}]},
        {"content": "Done."},
        {"tool_calls": [{"function": {"arguments": "1}"}}]},
    ]
    upstream.script = lambda _: [{"choices": [{"delta": delta}]} for delta in deltas]
    blocks = tenant.post("/messages", json=HI).json()["content"]
    assert [one.get("thinking") or one.get("text") or one["input"] for one in blocks] == [
        "Hm.",
        "So.",
        {"x": 1},
        "Done.",
    ]


def whole_call(index, **more):
    return {
        "tool_calls": [{"index": index, "function": {"name": "f", "arguments": f'{{"x":{index}}}'}, **more}]
    }


def delta(content, reason=None):
    return {"choices": [{"delta": content, "finish_reason": reason}]}


@pytest.mark.parametrize(
    ("events", "blocks"),
    [
        ([delta(whole_call(index), "tool_calls") for index in (0, 1)], [{"x": 0}, {"x": 1}]),
        ([delta({"content": "So."}, "stop"), delta(whole_call(0, id=7))], ["So.", {"x": 0}]),
        (
            [
                delta({"tool_calls": [whole_call(0, id="a")["tool_calls"][0] | {"index": index}]})
                for index in (0, 1)
            ],
            [{"x": 0}],
        ),
        ([delta({"function_call": {"name": "f", "arguments": '{"x":0}'}}, "function_call")], [{"x": 0}]),
        (
            [
                delta({"content": "So."}),
                {"choices": [{"message": {"content": "So."}, "finish_reason": "stop"}]},
            ],
            ["So."],
        ),
        ([{"choices": [{"delta": {}, "message": {"content": "So."}}]}], ["So."]),
        ([b"\xef\xbb\xbfdata: %s\n\n" % json.dumps(delta({"content": "So."})).encode()], ["So."]),
        ([{"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 1, "cached_tokens": -1}}], []),
    ],
    ids=range(8),
)
def test_nothing_is_lost_or_comes_twice(tenant, upstream, events, blocks):
    upstream.script = lambda _: events
    assert [
        one.get("text") or one["input"] for one in tenant.post("/messages", json=HI).json()["content"]
    ] == blocks


def test_a_reply_that_llama_cpp_cannot_read_is_billed_as_far_as_it_came(tenant, upstream):
    error = {"error": {"code": 500, "message": "Failed to parse input at pos 18: a"}}
    upstream.script = lambda call: [call.piece("a") | {"usage": call.usage(1)}, error]
    assert tenant.chat(**HI).json()["choices"][0]["finish_reason"] == "length"
    assert billed(tenant) == ("completed", 2, 0, 1, False)


@pytest.mark.parametrize(
    ("prompt", "words", "logged"),
    [
        ("PIN is 4711", "crashed on PIN is 4711", "crashed on … is …"),
        ("user: bob\npass: hunter9", "crashed on 'user: bob\\npass: hunter9'", "crashed on '…'"),
        ("пароль", 'crashed on "\\u043f\\u0430"', 'crashed on "  "'),
        ("Hi", "Failed to parse input at pos 18: the reply", "Failed to parse input at pos 18:"),
    ],
)
def test_the_log_has_no_word_of_the_prompt_or_the_reply(prompt, words, logged):
    assert RefusalError(500, words).for_the_log([prompt]) == logged
