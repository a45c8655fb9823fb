"""Receipts that the first release stored must still answer their retries."""

from saltgate.gateway.dialects.anthropic.call import MessagesCall
from saltgate.gateway.dialects.openai.chat import ChatCall
from saltgate.gateway.dialects.openai.completions import CompletionCall
from saltgate.gateway.inference.fingerprint import fingerprint_of

MARK = {"cache_control": {"type": "ephemeral"}}
COMPLETION = {"model": "m", "prompt": [[1, 2], [3]], "logit_bias": {"7": 1}, "cache_salt": "s"}
CHAT = {
    "model": "m",
    "messages": [{"role": "developer", "content": "Be brief."}, {"role": "user", "name": "a", "content": ""}],
    "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "object"}}},
    "service_tier": "flex",
    **MARK,
}
MESSAGES = {
    "model": "m",
    "max_tokens": 9,
    "tools": [{"name": "f", "input_schema": {"type": "object"}, **MARK}],
    "messages": [
        {"role": "user", "content": [{"text": "one"}, {"text": "two", **MARK}, {"text": "three"}]},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "hm"},
                {"type": "tool_use", "id": "c", "name": "f", "input": {"x": 1}, **MARK},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "is_error": True}]},
    ],
}


def test_a_request_has_the_fingerprint_that_86bef87_gave_it():
    requests = [
        CompletionCall.parse(COMPLETION).to_request(),
        ChatCall.parse(CHAT).to_request(),
        MessagesCall.parse(MESSAGES).to_request("/v1/messages"),
    ]
    assert [fingerprint_of(one).hex()[:16] for one in requests] == [
        "7421b6bc653969c6",
        "f221af0a8603ff6f",
        "4fdfa81bb2a0503a",
    ]
