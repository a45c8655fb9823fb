import json

import botocore.exceptions
import pytest

from tests.support.reciter import RECITER
from tests.support.server import MODEL, bearer

HI = {"modelId": MODEL, "messages": [{"role": "user", "content": [{"text": "Hi"}]}]}
SHORT = {"inferenceConfig": {"maxTokens": 3}}
ANTHROPIC_BODY = json.dumps({"max_tokens": 3, "messages": [{"role": "user", "content": "Hi"}]})


@pytest.fixture
def client(customer, monkeypatch):
    return customer.bedrock(monkeypatch)


def test_counts_in_the_body_in_headers_and_beforehand(client, customer):
    tokens = client.converse(**HI, **SHORT)["usage"]["inputTokens"]
    for given in ({"converse": {"messages": HI["messages"]}}, {"invokeModel": {"body": ANTHROPIC_BODY}}):
        assert client.count_tokens(modelId=MODEL, input=given)["inputTokens"] == tokens
    told = client.invoke_model(modelId=MODEL, body=ANTHROPIC_BODY)["ResponseMetadata"]
    [record, _] = customer.records()
    assert told["RequestId"] == record["id"]
    assert told["HTTPHeaders"]["x-amzn-bedrock-input-token-count"] == str(record["tokens"]["uncached"])


def test_a_stop_sequence_and_a_reply_that_is_sent_back(client):
    ask = HI | {"modelId": RECITER, "inferenceConfig": {"stopSequences": ["look"]}}
    reply = client.converse(**ask)
    assert (reply["stopReason"], reply["additionalModelResponseFields"]["stop_sequence"]) == (
        "stop_sequence",
        "look",
    )
    result = {"toolResult": {"toolUseId": "a", "content": [{"json": {"é": 1}}], "status": "error"}}
    history = [*HI["messages"], reply["output"]["message"], {"role": "user", "content": [result]}]
    assert client.converse(**ask | {"messages": history})["output"] == reply["output"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (
            {
                "messages": [
                    {"role": "user", "content": [{"image": {"format": "png", "source": {"bytes": b"x"}}}]}
                ]
            },
            "no images",
        ),
        (
            {"toolConfig": {"tools": [{"systemTool": {"name": "search"}}], "toolChoice": {"any": {}}}},
            "no hosted",
        ),
        ({"guardrailConfig": {"guardrailIdentifier": "g", "guardrailVersion": "1"}}, "'guardrailConfig'"),
        ({"performanceConfig": {"latency": "optimized"}}, "'performanceConfig'"),
        (
            {"system": [{"text": "a"}, {"cachePoint": {"type": "default", "ttl": "7m"}}]},
            r"system\[1\].cachePoint.*not on sale",
        ),
        ({"additionalModelRequestFields": {"top_k": "many"}}, "additionalModelRequestFields.top_k"),
        (
            {
                "outputConfig": {
                    "textFormat": {"type": "json_schema", "structure": {"jsonSchema": {"schema": "{"}}}
                }
            },
            "jsonSchema.schema' is not valid JSON",
        ),
    ],
)
def test_refusals(client, fields, words):
    with pytest.raises(client.exceptions.ValidationException, match=words):
        client.converse(**HI | fields)


def test_a_guardrail_is_not_silently_dropped_from_invoke_model(client):
    with pytest.raises(botocore.exceptions.ClientError, match="GuardrailIdentifier"):
        client.invoke_model(modelId=MODEL, body=ANTHROPIC_BODY, guardrailIdentifier="g", guardrailVersion="1")


def test_a_signature_and_a_throttled_key_are_told_what_to_do(gateway):
    path, body = f"/model/{MODEL}/converse", HI | SHORT
    signed = gateway.http.post(path, json=body, headers={"authorization": "AWS4-HMAC-SHA256 Credential=x"})
    assert "AWS_BEARER_TOKEN_BEDROCK" in signed.json()["message"]
    headers = bearer(gateway.new_tenant(limits={"requests_per_minute": 1}).secret)
    throttled = [gateway.http.post(path, json=body, headers=headers) for _ in range(2)][1]
    assert int(throttled.headers["x-amz-retry-after"]) == 1000 * int(throttled.headers["retry-after"]) > 0
