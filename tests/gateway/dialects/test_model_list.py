from harness.programs import wait_for
from saltgate.gateway.backends.capabilities import Capabilities
from tests.support.server import MODEL, code_of, serve_upstream
from tests.support.upstream import listing

RATES = {"input": "0.001", "output": "2.5", "cache_read": "0.0001", "cache_write": {"5m": "1", "30m": "3"}}


def test_an_engine_is_listed_with_the_callers_prices(server):
    tenant = server.new_tenant(rates=RATES)
    model = tenant.sdk.models.retrieve(MODEL)
    assert model.pricing == {
        "prompt": "0.000000001",
        "completion": "0.0000025",
        "input_cache_read": "0.0000000001",
        "input_cache_write": "0.000003",
    }
    assert model.context_length == model.max_output_length == model.max_model_len
    assert (model.quantization, model.is_ready) == ("int8", True)
    assert model.supported_features == ["tools", "json_mode", "structured_outputs", "logprobs"]

    document = tenant.get(f"/models/{MODEL}", format="openrouter").json()
    (text_input,), (text_output,) = document["input_modalities"], document["output_modalities"]
    assert [
        (one.get("ttl_seconds"), one.get("implicit"), one["cost_usd"]) for one in text_input["pricing"]
    ] == [
        (None, None, "0.000000001"),
        (None, None, "0.0000000001"),
        (300, None, "0.000001"),
        (1800, None, "0.000003"),
        (1800, True, "0.000003"),
    ]
    assert text_input["supported_inputs"]["max_context_length"]["value"] == model.context_length
    assert text_output["supported_parameters"]["temperature"] == {"type": "range", "min": 0, "max": 2}
    assert {"tools", "response_format", "top_logprobs"} <= text_output["supported_parameters"].keys()
    assert tenant.get("/models", format="openrouter").json() == {"data": [document]}


def test_no_other_currency_can_be_taken_for_usd(server):
    tenant = server.new_tenant(rates=RATES, currency="EUR")
    (model,) = tenant.get("/models").json()["data"]
    assert (model["currency"], model["local_pricing"]["completion"]) == ("EUR", "0.0000025")
    assert "pricing" not in model
    assert tenant.get("/models", format="openrouter").status_code == 400


def test_an_upstream_is_listed_as_the_operator_states_and_created_outlasts_a_restart(tmp_path, upstream):
    upstream.models = listing("library", max_model_len=4096)
    stated = {"display_name": "Old", "quantization": "fp8", "max_output_length": 100, "datacenters": ["de"]}
    with serve_upstream(tmp_path, upstream) as server:
        members = [{"url": upstream.url, "model": MODEL, "name": "rented-box", "kind": "ollama"}]
        end = {"retires_at": "2100-01-01T00:30:00+02:00", "successor": MODEL}
        server.create(
            "/models", name="old", upstreams=members, listing=stated | {"features": ["tools"]}, **end
        )
        tenant = server.new_tenant(rates=RATES, models=(MODEL, "old"))
        wait_for(lambda: tenant.get("/models/old").json().get("is_ready"))
        plain, old = (tenant.get(f"/models/{name}").json() for name in (MODEL, "old"))
        assert (plain["supported_features"], plain["quantization"]) == ([], None)
        assert (old["name"], old["quantization"], old["supported_features"]) == ("Old", "fp8", ["tools"])
        assert (old["deprecation_date"], old["successor"]) == ("2099-12-31T22:00:00Z", MODEL)
        assert "top_k" not in old["supported_sampling_parameters"]
        assert "input_cache_write" not in old["pricing"]
        assert tenant.sdk.models.retrieve("old").shutdown_date == "2099-12-31"
        shown = tenant.anthropic.models.retrieve("old")
        assert (shown.display_name, shown.lifecycle, shown.max_tokens) == ("Old", "deprecated", 100)
        everything = tenant.get("/models").text + tenant.get("/models", format="openrouter").text
        assert [word for word in ("rented-box", "127.0.0.1", "ollama") if word in everything] == []

        limited = tenant.with_new_key(limits={"allowed_models": ["old"]})
        assert "successor" not in limited.get("/models/old").json()
        assert code_of(limited.get(f"/models/{MODEL}")) == (404, "model_not_found")
    with serve_upstream(tmp_path, upstream) as tenant.server:
        created = {one["id"]: one["created"] for one in tenant.get("/models").json()["data"]}
        assert created == {MODEL: plain["created"], "old": old["created"]}


def test_a_pool_claims_only_what_every_member_has():
    engine = Capabilities(frozenset(("tools", "top_k", "stop")), frozenset(("reasoning",)), "int8")
    rented = Capabilities(frozenset(("stop",)), frozenset(("top_k",)))
    assert Capabilities.common_to([engine, rented]) == ({"stop"}, {"reasoning", "top_k"}, None, None)
    assert Capabilities.common_to([engine, engine]) == engine
