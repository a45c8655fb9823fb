"""`echo` on `/v1/completions`, and the other settings that evaluation harnesses send."""

import pytest

from harness.checkpoints import CONTEXT, END
from tests.gateway.caching.test_keeping import LOST
from tests.support.server import MODEL, code_of, events_of

SCORED = {"echo": True, "logprobs": 2, "temperature": 0}
KEY = {"idempotency-key": "scored"}


def test_each_choice_of_each_prompt_begins_with_it_and_the_prompts_are_billed_once(tenant):
    prompts = ["Salt é", [72, 105], "x" * 300]
    reply = tenant.complete(prompt=prompts, n=2, max_tokens=2, logit_bias={97: 100}, **SCORED).json()
    texts = [text + "aa" for text in ("Salt é", "Hi", "x" * 300) for _ in range(2)]
    assert [one["text"] for one in reply["choices"]] == texts
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (7 + 2 + 300, 12)
    logprobs = reply["choices"][1]["logprobs"]
    assert logprobs["tokens"] == [*"Salt ", "\\xc3", "\\xa9", "a", "a"]
    assert logprobs["text_offset"] == [0, 1, 2, 3, 4, 5, 5, 6, 7]
    first, *rest = zip(logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)
    assert first == ("S", None, None)
    assert all(top[token] == own < 0 and len(top) in (2, 3) for token, own, top in rest)


def test_a_reply_that_is_echoed_gets_the_logprobs_that_it_had(tenant):
    letters = dict.fromkeys(b"abc", 50)
    [first] = tenant.complete(max_tokens=20, logprobs=0, logit_bias=letters).json()["choices"]
    [again] = tenant.complete(prompt="Hi" + first["text"], max_tokens=0, **SCORED).json()["choices"]
    assert again["logprobs"]["token_logprobs"][2:] == pytest.approx(
        first["logprobs"]["token_logprobs"], abs=0.05
    )


def test_a_stream_and_its_replays_say_the_same(tenant):
    ask = {"prompt": ["one", "two"], "n": 2, "logit_bias": {END: -100}, **SCORED}
    streamed = [
        one for event in events_of(tenant.complete(KEY, stream=True, **ask).text) for one in event["choices"]
    ]
    replay = tenant.complete(KEY, **ask)
    assert replay.headers["idempotent-replayed"] == "true"
    assert replay.json()["choices"] == tenant.complete(**ask).json()["choices"]
    for whole in replay.json()["choices"]:
        own = [one for one in streamed if one["index"] == whole["index"]]
        assert "".join(one["text"] for one in own) == whole["text"]
        for name, values in whole["logprobs"].items():
            assert [value for one in own for value in one["logprobs"][name]] == values


def test_with_no_tokens_only_the_prompt_is_held_and_billed_and_it_may_fill_the_context(server):
    tenant = server.new_tenant(credit=f"{CONTEXT / 10**6:f}")
    reply = tenant.sdk.completions.create(model=MODEL, prompt="a" * CONTEXT, echo=True, max_tokens=0, n=2)
    assert [(one.text, one.finish_reason, one.logprobs) for one in reply.choices] == [
        ("a" * CONTEXT, "length", None)
    ] * 2
    assert (reply.usage.completion_tokens, tenant.balance()) == (0, "0")


def test_a_scored_prompt_is_computed_whole_and_is_a_read_only_where_it_is_leased(server, tenant):
    def scored(prompt):
        reply = tenant.complete(prompt=prompt, max_tokens=0, **SCORED).json()
        counts = (
            reply["usage"]["prompt_tokens_details"]["cached_tokens"],
            reply["saltgate"]["cache"]["reused_tokens"],
        )
        return reply["choices"], counts

    text, lost = "Salt and water. " * 4, server.metrics()[LOST]
    prompt = f"<s><|turn|>user:{text}<|end|>"
    choices, counts = scored(prompt)
    assert (counts, scored(prompt)) == ((0, 0), (choices, (0, 0)))
    leasing = tenant.chat(
        messages=[{"role": "user", "content": text, "cache_control": {"type": "ephemeral"}}]
    ).json()
    assert leasing["usage"]["prompt_tokens_details"]["cache_write_tokens"] == 64
    assert scored(prompt) == (choices, (64, 0))
    assert server.metrics()[LOST] == lost


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 0, "echo": True, "min_tokens": 1}, "min_tokens"),
        ({"prompt": "a" * 400, "echo": True, "n": 64, "logprobs": 20}, "echo"),
        ({"bad_words": ["a" * 100]}, "bad_words"),
    ],
)
def test_what_is_refused_is_named(tenant, fields, param):
    response = tenant.complete(**fields)
    assert (code_of(response), response.json()["error"]["param"]) == ((400, "invalid_value"), param)


def test_many_stops_bad_words_and_a_constraint_reach_the_engine(tenant):
    def text(**fields):
        return tenant.complete(max_tokens=6, logit_bias={97: 100, 98: 50}, **fields).json()["choices"][0][
            "text"
        ]

    assert text(bad_words=["aaa"]) == "aabaab"
    assert text(bad_words=["aaa"], stop=[*map(str, range(19)), "ba"], stop_token_ids=list(range(20))) == "aa"
    assert text(guided_choice=["ab", "ba"], bad_words=["aaa"], echo=True) == "Hiab"
