"""Embeddings and reranking through upstreams, and what keeps an embedding model's vectors its own."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from threading import Event

import numpy as np
import pytest

from harness import programs
from harness.programs import wait_for
from tests.support.encoders import (
    EMBEDDER,
    NO_SUCH_ROUTE,
    RERANKER,
    embed,
    embedding,
    rerank,
    reranking,
    vector_of,
    vectors_in,
)
from tests.support.server import MODEL, Server, code_of
from tests.support.upstream import Whole, billed, like_vllm, listing, running_upstream


@pytest.fixture
def add(gateway):
    """Adds a model with an upstream for each script, and returns its name and them once all are known."""
    with ExitStack() as stack:

        def add(*scripts, owner="vllm", **config):
            name, upstreams = uuid.uuid4().hex, [stack.enter_context(running_upstream()) for _ in scripts]
            for upstream, script in zip(upstreams, scripts, strict=True):
                upstream.script = upstream.probe_script = script
                upstream.models = listing(owner)
            members = [
                {"url": one.url, "model": "remote/name", "priority": at} | config
                for at, one in enumerate(upstreams)
            ]
            gateway.create("/models", name=name, upstreams=members)
            stack.callback(gateway.admin, "DELETE", f"/models/{name}")
            wait_for(
                lambda: (one := shown(gateway, name))["kind"] and all(m["state"] for m in one["members"])
            )
            return name, *upstreams

        yield add


def shown(gateway, name):
    return gateway.admin("GET", f"/models/{name}").json()


def test_a_flag_is_enough_and_the_starter_price_follows_the_kind(tmp_path, upstream, run):
    upstream.script = upstream.probe_script = embedding
    upstream.models = listing("vllm", id="m")
    with Server(tmp_path, "--upstream", f"m={upstream.url}") as server:
        tenant = server.new_tenant(rates=None)
        assert (vectors_in(embed(tenant, ["a", "bc"], "m")) == [vector_of("a"), vector_of("bc")]).all()
        assert billed(tenant) == ("completed", 3, 0, 0, False)
        assert code_of(tenant.chat(model="m")) == (400, "wrong_route")
        wait_for(lambda: server.admin("GET", "/prices").json()["data"][0]["per_million"]["output"] is None)
        assert '"level":"error"' not in server.output.replace(" ", "")
    assert "vllm, for embedding" in run(["doctor", "--upstream", f"m={upstream.url}"]).output


def test_what_is_asked_is_passed_on_or_done_here(add, new_tenant):
    name, upstream = add(embedding, pass_fields=["task"])
    tenant = new_tenant(name)
    [short] = vectors_in(embed(tenant, "abc", name, dimensions=4, truncate=True, task="query"))
    assert short == pytest.approx(vector_of("abc")[:4] / np.linalg.norm(vector_of("abc")[:4]))
    assert upstream.calls[0].body == {
        "model": "remote/name",
        "input": ["abc"],
        "dimensions": 4,
        "encoding_format": "base64",
        "truncate_prompt_tokens": -1,
        "task": "query",
    }
    assert embed(tenant, "abc", name, dimensions=33).json()["error"]["param"] == "dimensions"


@pytest.mark.parametrize(("owner", "status"), [("vllm", 400), ("openai-internal", 200)])
def test_token_ids_go_unchecked_only_to_openai(add, new_tenant, owner, status):
    name, _ = add(embedding, owner=owner)
    assert embed(new_tenant(name), [[9906, 1917]], name).status_code == status


def test_a_tokenizer_gives_an_exact_hold_and_knows_its_ids(add, new_tenant, checkpoints):
    name, _ = add(embedding, tokenizer=str(checkpoints[EMBEDDER]))
    assert embed(new_tenant(name, credit="0.005"), "abc", name).status_code == 200
    assert [embed(new_tenant(name), ids, name).status_code for ids in ([0, 4, 2], [4])] == [200, 400]


def test_the_hold_covers_what_a_server_does_not_cut(add, new_tenant, checkpoints):
    name, upstream = add(embedding, owner="acme", tokenizer=str(checkpoints[EMBEDDER]))
    short, enough = (new_tenant(name, credit=one) for one in ("0.051", "0.052"))
    assert (embed(short, "a" * 50, name, truncate_prompt_tokens=4).status_code, upstream.calls) == (402, [])
    assert embed(enough, "a" * 50, name, truncate_prompt_tokens=4).json()["saltgate"]["cost"] == "0.05"


def test_the_hold_covers_a_server_that_ignores_a_limit_on_documents(add, new_tenant, checkpoints):
    name, upstream = add(reranking, owner="acme", tokenizer=str(checkpoints[RERANKER]))
    refusal = rerank(new_tenant(name, credit="0.05"), ["a" * 50], name, max_tokens_per_doc=4)
    assert (refusal.status_code, upstream.calls) == (402, [])


@pytest.mark.parametrize("more", [{}, {"truncate": True}])
def test_a_limit_on_documents_is_passed_on_and_lowers_an_estimated_bill(add, new_tenant, more):
    name, upstream = add(reranking, owner="cohere")
    rerank(tenant := new_tenant(name), ["a" * 4000], name, max_tokens_per_doc=10, **more)
    assert upstream.calls[0].body["max_tokens_per_doc"] == 10
    assert billed(tenant) == ("completed", 1 + 10, 0, 0, True)


def test_without_usage_the_hold_covers_the_bytes_and_the_bill_is_an_estimate(add, new_tenant):
    name, upstream = add(partial(reranking, meta={"billed_units": {"search_units": 1}}), owner="cohere")
    assert (rerank(new_tenant(name, credit="0.2"), model=name).status_code, upstream.calls) == (402, [])
    results = rerank(tenant := new_tenant(name), model=name, top_n=1).json()["results"]
    assert results == [{"index": 1, "relevance_score": 1.0}]
    assert billed(tenant) == ("completed", 1 + 2, 0, 0, True)


def test_vectors_that_are_still_to_come_count_toward_a_tenants_share(add, new_tenant):
    def wide(call):
        if len(call.body.get("input", ())) > 1:
            may_answer.wait(30)
            return Whole(400, {"error": {"message": "No."}})
        return Whole(200, {"data": [{"embedding": [1.0] * 8192}]}) if "input" in call.body else NO_SUCH_ROUTE

    may_answer, (name, upstream) = Event(), add(wide)
    loud, inputs = new_tenant(name), ["a"] * 2048  # whose vectors take 64 MiB
    with ThreadPoolExecutor() as threads:
        for _ in range(2):
            threads.submit(embed, loud, inputs, name)
        wait_for(lambda: len(upstream.calls) == 2)
        refusal, of_another = embed(loud, inputs, name), embed(new_tenant(name), "a", name)
        may_answer.set()
    assert (code_of(refusal), of_another.status_code) == ((503, "overloaded"), 200)


def test_ollama_is_told_not_to_truncate(add, new_tenant):
    def ollama(call):
        if call.path != "/api/embed":
            return Whole(400, {"error": {"message": '"m" does not support chat'}})
        vectors = [vector_of(one).tolist() for one in call.body["input"]]
        return Whole(200, {"embeddings": vectors, "prompt_eval_count": 7})

    name, upstream = add(ollama, owner="library")
    assert embed(new_tenant(name), "abc", name).json()["usage"]["total_tokens"] == 7
    assert upstream.calls[0].body["truncate"] is False


@pytest.mark.parametrize(
    "data",
    [
        [],
        [{"index": 1, "embedding": [1.0]}],
        [{"embedding": [None]}],
        [{"embedding": "AADAfw=="}],
        [{"embedding": "A"}],
    ],
)
def test_a_useless_answer_goes_to_the_next_member_and_is_billed_once(add, new_tenant, data):
    name, first, _ = add(embedding, embedding)
    first.script = lambda _: Whole(200, {"data": data})
    tenant = new_tenant(name)
    assert (vectors_in(embed(tenant, "abc", name)) == vector_of("abc")).all()
    [record] = tenant.records()
    assert [one.get("error") for one in record["trace"]["attempts"]] == ["upstream_failed", None]


def test_a_member_with_other_weights_or_of_another_kind_never_serves(gateway, add, new_tenant):
    name, first, other, chat = add(embedding, partial(embedding, seed=1), like_vllm)
    wait_for(lambda: [one["state"] for one in shown(gateway, name)["members"]] == ["up", "down", "down"])
    assert "other weights" in shown(gateway, name)["members"][1]["detail"]
    first.script = lambda _: Whole(500, {})
    assert (embed(new_tenant(name), "abc", name).status_code, other.calls, chat.calls) == (502, [], [])


def test_an_embedding_model_keeps_its_weights_and_passes_no_request_on(gateway, add, new_tenant, checkpoints):
    name, upstream = add(embedding)

    def change(force=False, **fields):
        return gateway.admin("PATCH", f"/models/{name}", json=fields, params={"force": force}).status_code

    renamed = [{"url": upstream.url, "model": "other"}]
    assert change(fallbacks=[EMBEDDER]) == 400
    assert change(upstreams=renamed) == change(source=str(checkpoints[EMBEDDER])) == 409
    assert change(retires_at="2020-01-01T00:00:00Z", successor=MODEL) == 400
    assert change(True, upstreams=renamed) == 200
    assert change(retires_at="2020-01-01T00:00:00Z", successor=EMBEDDER) == 200
    refusal = embed(new_tenant(name, EMBEDDER), "abc", name)
    assert (refusal.status_code, f"successor, '{EMBEDDER}'" in refusal.text) == (404, True)


def test_a_reranker_may_fall_back(gateway, add, new_tenant):
    (name, upstream), (spare, _) = add(reranking), add(reranking)
    gateway.admin("PATCH", f"/models/{name}", json={"fallbacks": [spare]}).raise_for_status()
    upstream.script = lambda _: NO_SUCH_ROUTE
    assert rerank(new_tenant(name, spare), model=name).json()["model"] == spare
    gateway.admin("PATCH", f"/models/{name}", json={"fallbacks": []})


def test_a_price_without_output_sells_no_generation(gateway, new_tenant, upstream):
    upstream.probe_script = lambda _: Whole(500, {})  # so its kind is not found
    gateway.create("/models", name=(name := uuid.uuid4().hex), upstreams=[{"url": upstream.url}])
    tenant = new_tenant(name)
    assert (code_of(tenant.chat(model=name)), upstream.calls) == ((403, "model_not_priced"), [])
    gateway.admin("DELETE", f"/models/{name}")


def test_another_saltgate_is_an_upstream(gateway, new_tenant):
    inner, name = new_tenant(), uuid.uuid4().hex
    member = {"url": f"{gateway.url}/v1", "model": EMBEDDER, "api_key": inner.secret}
    gateway.create("/models", name=name, upstreams=[member])
    assert (vectors_in(embed(new_tenant(name), [0, 4, 2], name)) == vectors_in(embed(inner, "a"))).all()
    gateway.admin("DELETE", f"/models/{name}")


def test_a_real_llama_server_embeds(gateway, new_tenant, missing, tiny_model, tmp_path):
    from harness.gguf_files import write_gguf

    if not programs.llama_server_program():
        missing("llama-server", "conda install -c conda-forge llama.cpp, or brew install llama.cpp")
    options = "--embedding", "--pooling", "mean", "--ubatch-size", "64"
    with programs.running_llama_server(write_gguf(tiny_model, tmp_path / "tiny.gguf"), *options) as url:
        gateway.create("/models", name="emb", upstreams=[{"url": url}])
        tenant = new_tenant("emb")
        assert vectors_in(embed(tenant, ["a", "bc"], "emb", dimensions=8)).shape == (2, 8)
        assert billed(tenant) == ("completed", 3, 0, 0, False)
        assert code_of(embed(tenant, "a" * 99, "emb")) == (400, "context_length_exceeded")
        gateway.admin("DELETE", "/models/emb")
