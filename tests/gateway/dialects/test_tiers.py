from decimal import Decimal

import pytest

from tests.support.server import MODEL

MESSAGES = [{"role": "user", "content": "Hi"}]


def served_tiers(tenant, monkeypatch, name):
    """As each dialect's SDK reports it, whole and streamed."""
    chat = {"model": MODEL, "messages": MESSAGES, "max_tokens": 2, "service_tier": name}
    converse = {"modelId": MODEL, "messages": [{"role": "user", "content": [{"text": "Hi"}]}]}
    converse |= {"inferenceConfig": {"maxTokens": 2}, "serviceTier": {"type": name}}
    bedrock, invoked = (
        tenant.bedrock(monkeypatch),
        '{"max_tokens": 2, "messages": [{"role": "user", "content": "Hi"}]}',
    )
    return [
        tenant.sdk.chat.completions.create(**chat).service_tier,
        list(tenant.sdk.chat.completions.create(**chat, stream=True))[0].service_tier,  # noqa: RUF015
        tenant.sdk.responses.create(
            model=MODEL, input="Hi", max_output_tokens=2, service_tier=name
        ).service_tier,
        tenant.complete(service_tier=name).json()["service_tier"],
        tenant.post("/messages", json=chat).json()["usage"]["service_tier"].replace("standard", "default"),
        bedrock.converse(**converse)["serviceTier"]["type"],
        list(bedrock.converse_stream(**converse)["stream"])[-1]["metadata"]["serviceTier"]["type"],
        bedrock.invoke_model(modelId=MODEL, body=invoked, serviceTier=name)["serviceTier"],
    ]


@pytest.mark.parametrize(("tier", "multiplier"), [("priority", "2"), ("default", "1"), ("flex", "0.5")])
def test_every_dialect_serves_reports_and_prices_a_tier_alike(customer, monkeypatch, tier, multiplier):
    assert served_tiers(customer, monkeypatch, tier) == [tier] * 8
    records = customer.records()
    assert len(records) == 8
    for record in records:
        tokens = record["tokens"]
        plain = (tokens["uncached"] + Decimal("0.1") * tokens["cache_read"] + 5 * tokens["output"]) / 10**6
        assert (record["tier"], Decimal(record["cost"])) == (tier, plain * Decimal(multiplier))
