"""Embeddings and reranking on the engine, as clients call them."""

import json
from decimal import Decimal

import numpy as np
import pytest

from harness.programs import wait_for
from saltgate.gateway.batches.validation import InputFile
from tests.support.encoders import EMBEDDER, RERANKER, embed, rerank, vectors_in
from tests.support.server import MODEL, bearer, code_of
from tests.support.transcripts import opt_in, transcript_of

TEXTS = ["salt", "a rope and a sail", "the tide"]
HI = [{"role": "user", "content": "Hi"}]


def test_a_langchain_app_indexes_reranks_and_answers_on_one_invoice(gateway, tenant):
    import cohere
    from langchain_core.output_parsers import StrOutputParser
    from langchain_core.prompts import ChatPromptTemplate
    from langchain_core.runnables import RunnablePassthrough
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings

    access = {"base_url": f"{gateway.url}/v1", "api_key": tenant.secret}
    embeddings = OpenAIEmbeddings(model=EMBEDDER, check_embedding_ctx_length=False, **access)
    retriever = InMemoryVectorStore.from_texts(TEXTS, embeddings).as_retriever(search_kwargs={"k": 2})
    reranker = cohere.ClientV2(tenant.secret, base_url=gateway.url)

    def best_of(found):
        texts = [one.page_content for one in found["documents"]]
        assert texts[0] == found["question"]
        [best] = reranker.rerank(model=RERANKER, query=found["question"], documents=texts, top_n=1).results
        return found | {"context": texts[best.index]}

    chain = (
        {"documents": retriever, "question": RunnablePassthrough()}
        | RunnablePassthrough()
        | best_of
        | ChatPromptTemplate.from_template("{context}\n{question}")
        | ChatOpenAI(model=MODEL, max_completion_tokens=4, **access)
        | StrOutputParser()
    )
    assert isinstance(chain.invoke("the tide"), str)

    draft = gateway.create("/invoices", tenant_id=tenant.id)
    lines = gateway.admin("POST", f"/invoices/{draft['id']}/finalize").json()["lines"]
    by_model = {line["model"]: line for line in lines if line["model"]}
    assert by_model.keys() == {MODEL, EMBEDDER, RERANKER}
    assert Decimal(by_model[EMBEDDER]["quantity"]) == (4 + 13 + 7) + 7 + 4 * 2


def test_the_openai_sdk_gets_the_librarys_vectors_in_either_format(tenant, checkpoints):
    from sentence_transformers import SentenceTransformer

    expected = SentenceTransformer(str(checkpoints[EMBEDDER]), device="cpu").encode(TEXTS)
    sdk = tenant.sdk.with_options(_extra_kwargs={"_strict_response_validation": False})  # it unpacks later
    packed = sdk.embeddings.create(model=EMBEDDER, input=TEXTS)
    plain = tenant.sdk.embeddings.create(model=EMBEDDER, input=TEXTS, encoding_format="float")
    assert [one.embedding for one in packed.data] == [one.embedding for one in plain.data]
    assert (np.sum(expected * [one.embedding for one in plain.data], axis=1) > 0.99).all()
    assert (plain.usage.prompt_tokens, plain.usage.total_tokens, plain.saltgate["cost"]) == (30, 30, "0.03")
    record = tenant.records()[0]
    assert (record["route"], record["tokens"]["uncached"], record["cost"]) == ("/v1/embeddings", 30, "0.03")
    assert record["sampling"] == {"inputs": 3}


def test_dimensions_shorten_a_vector_and_keep_it_normal(tenant):
    [whole], [short] = vectors_in(embed(tenant)), vectors_in(embed(tenant, dimensions=8))
    assert short == pytest.approx(whole[:8] / np.linalg.norm(whole[:8]), abs=1e-5)


def test_the_most_inputs_come_back_in_order(tenant):
    vectors = vectors_in(embed(tenant, ["a", "bc"] * 1024))
    assert np.abs(vectors - np.tile(vectors_in(embed(tenant, ["a", "bc"])), (1024, 1))).max() < 0.02


def test_only_the_models_own_token_ids_are_taken(tenant):
    assert (vectors_in(embed(tenant, [0, 4, 2])) == vectors_in(embed(tenant, "a"))).all()
    as_langchain_sends = embed(tenant, [[64, 65]])
    assert code_of(as_langchain_sends) == (400, "foreign_token_ids")
    assert "check_embedding_ctx_length=False" in as_langchain_sends.text
    assert embed(tenant, [[64, 65]], trust_token_ids=True).json()["usage"]["prompt_tokens"] == 2


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [({"truncate": True}, 128), ({"truncate_prompt_tokens": -1}, 128), ({"truncate_prompt_tokens": 9}, 9)],
)
def test_too_long_is_an_error_unless_truncation_is_asked_for(tenant, fields, tokens):
    for call in (embed, rerank):
        refusal = call(tenant, ["a", "b " * 200])
        assert (*code_of(refusal), "[1]" in refusal.text) == (400, "context_length_exceeded", True)
        assert call(tenant, ["b " * 200], **fields).json()["usage"]["total_tokens"] == tokens


def test_cutting_from_the_start_is_refused(tenant):
    refusal = embed(tenant, truncate=True, truncation_direction="left")
    assert code_of(refusal) == (400, "unsupported_parameter")


def test_bad_input_names_its_field_and_costs_nothing(tenant):
    cases = [
        *(embed(tenant, one) for one in ("", [], [""], ["a", [1]], [1.5], [[0, 9999, 2]], ["a"] * 2049, {})),
        embed(tenant, dimensions=65),
        embed(tenant, encoding_format="bytes"),
        embed(tenant, truncate_prompt_tokens=2),
        embed(tenant, truncate=False, truncation=True),
        embed(tenant, task="retrieval.query"),
        rerank(tenant, []),
        rerank(tenant, [{"title": "a"}]),
        rerank(tenant, query=""),
        rerank(tenant, rank_fields=["title"]),
    ]
    assert {one.status_code for one in cases} == {400}
    assert [one.json()["error"]["param"] for one in cases] == [
        *["input"] * 8,
        *("dimensions", "encoding_format", "truncate_prompt_tokens", "truncation", "task"),
        *("documents", "documents[0]", "query", "rank_fields"),
    ]
    assert tenant.records() == []
    assert embed(tenant, colour="red").json()["saltgate"]["ignored"][0]["param"] == "colour"


def test_both_of_coheres_clients_rerank(gateway, tenant):
    import cohere

    asked = {"model": RERANKER, "query": "sea"}
    first = cohere.Client(tenant.secret, base_url=gateway.url).rerank(
        documents=[{"text": one} for one in TEXTS], return_documents=True, **asked
    )
    scores = [one.relevance_score for one in first.results]
    assert scores == sorted(scores, reverse=True)
    assert [one.document.text for one in first.results] == [TEXTS[one.index] for one in first.results]
    assert first.meta.billed_units.input_tokens == 24 + 3 * (3 + 3)
    client = cohere.ClientV2(tenant.secret, base_url=gateway.url)
    best = client.rerank(documents=TEXTS, top_n=2, **asked).results
    assert [one.index for one in best] == [one.index for one in first.results[:2]]
    assert client.rerank(documents=TEXTS, max_tokens_per_doc=1, **asked).meta.billed_units.input_tokens == 21


def test_the_wrong_route_names_the_right_one_in_every_dialect(gateway, tenant):
    converse = {"messages": [{"role": "user", "content": [{"text": "Hi"}]}]}
    for model, route in ((EMBEDDER, "/v1/embeddings"), (RERANKER, "/v1/rerank")):
        for refusal in (
            tenant.chat(model=model),
            tenant.complete(model=model),
            tenant.post("/responses", json={"model": model, "input": "Hi"}),
            tenant.post("/messages", json={"model": model, "messages": HI, "max_tokens": 1}),
            tenant.post("/messages/count_tokens", json={"model": model, "messages": HI}),
            gateway.http.post(f"/model/{model}/converse", json=converse, headers=bearer(tenant.secret)),
        ):
            assert (refusal.status_code, route in refusal.text) == (400, True), refusal.text
    assert "/v1/chat/completions" in embed(tenant, model=MODEL).text
    assert "/v1/rerank" in embed(tenant, model=RERANKER).text
    assert code_of(rerank(tenant, model=EMBEDDER)) == (400, "wrong_route")


def test_limits_credit_and_tiers_apply(new_tenant):
    prepaid = new_tenant(credit="0.012")
    assert embed(prepaid, service_tier="priority").json()["saltgate"]["cost"] == "0.01"
    assert (embed(prepaid).status_code, prepaid.balance()) == (402, "0.002")
    limited = new_tenant(limits={"tokens_per_minute": 8, "allowed_models": [EMBEDDER]})
    assert [one.status_code for one in (embed(limited), embed(limited), rerank(limited))] == [200, 429, 403]


def test_a_retry_gets_the_same_vectors_and_is_billed_once(tenant):
    key = {"idempotency-key": "once"}
    first, again = embed(tenant, TEXTS, headers=key), embed(tenant, TEXTS, headers=key)
    assert (again.json(), again.headers["idempotent-replayed"]) == (first.json(), "true")
    assert code_of(embed(tenant, TEXTS, headers=key, dimensions=8)) == (422, "idempotency_key_reused")
    assert len(tenant.records()) == 1


def test_a_batch_embeds_at_its_tiers_price(tenant):
    line = {"custom_id": "a", "url": "/v1/embeddings", "body": {"model": EMBEDDER, "input": ["ab", "cd"]}}
    file = tenant.sdk.files.create(file=("in.jsonl", json.dumps(line).encode()), purpose="batch")
    batch = tenant.sdk.batches.create(input_file_id=file.id, endpoint=line["url"], completion_window="24h")
    output = wait_for(lambda: tenant.sdk.batches.retrieve(batch.id).output_file_id)
    body = tenant.sdk.files.content(output).json()["response"]["body"]
    assert (len(body["data"]), body["saltgate"]["cost"]) == (2, "0.004")


def test_a_batch_has_a_bound_on_its_vectors():
    def problems(*inputs):
        lines = (json.dumps({"custom_id": at, "body": {"input": one}}) for at, one in enumerate(inputs))
        (file := InputFile("/v1/embeddings")).read("\n".join(lines).encode(), is_last=True)
        return [(one.code, one.line) for one in file.problems]

    almost = [["a"] * 2000] * 24 + [[[5]] * 1998]
    assert problems(*almost, "text", [0, 4, 2]) == []
    assert problems(*almost, ["a"] * 3, "text") == [("too_many_tasks", 26)]


def test_a_transcript_has_the_texts_and_the_scores(tenant):
    reader = opt_in(tenant)
    kept = transcript_of(reader, (answer := rerank(tenant).json())["id"])
    assert [one["text"] for one in kept["prompt"]] == ['"q"', "ab", "cdef"]
    assert sorted(json.loads(kept["reply"][0]["text"]))[::-1] == [
        one["relevance_score"] for one in answer["results"]
    ]


def test_the_list_of_models_has_each_kind(tenant):
    listed = {one["id"]: one for one in tenant.get("/models").json()["data"]}
    assert [listed[name]["kind"] for name in (MODEL, EMBEDDER, RERANKER)] == [
        "generation",
        "embedding",
        "reranking",
    ]
    own = listed[EMBEDDER]
    assert (own["dimensions"], own["output_modalities"], own["max_output_length"]) == (
        64,
        ["embeddings"],
        None,
    )
    assert own["pricing"] == {"prompt": "0.001", "completion": "0"}
    assert [one["id"] for one in tenant.get("/models", format="openrouter").json()["data"]] == [MODEL]


def test_only_an_encoders_price_has_input_alone(gateway, tenant, run):
    prices = gateway.admin("GET", "/prices", params={"model": EMBEDDER}).json()["data"]
    [starter] = [one for one in prices if one["starter"]]
    assert starter["per_million"] == {"input": "0.1", "output": None, "cache_read": None, "cache_write": {}}
    refusal = gateway.admin("POST", "/prices", json={"model": MODEL, "per_million": {"input": "1"}})
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "per_million.output")

    def imported(model):
        return gateway.admin(
            "POST", "/prices/import", content=f"model,tenant,input\n{model},{tenant.id},2000"
        )

    assert [one["column"] for one in imported(MODEL).json()["errors"]] == ["output", "cache_read"]
    assert imported(EMBEDDER).json()["applied"]
    assert embed(tenant).json()["saltgate"]["cost"] == "0.01"
    command = ["prices", "create", RERANKER, "--input", "3", "--tenant", tenant.id, *gateway.store_options]
    assert run(command).exit_code == 0
