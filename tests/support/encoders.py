"""Scripts with which the mock upstream embeds or reranks, and calls of the two routes."""

import base64

import numpy as np

from tests.support.upstream import Whole

EMBEDDER, RERANKER = "test/vectors", "test/scores"
NO_SUCH_ROUTE = Whole(404, {"detail": "Not Found"})


def vector_of(text, seed=0):
    vector = np.random.default_rng([seed, *(text.encode() if isinstance(text, str) else text)]).normal(
        size=32
    )
    return (vector / np.linalg.norm(vector)).astype("<f4")


def embedding(call, *, seed=0, has_usage=True):
    """It has a token for each character, ignores `dimensions`, and answers last input first."""
    if not call.path.endswith("/embeddings"):
        return NO_SUCH_ROUTE
    inputs, is_packed = call.body["input"], call.body.get("encoding_format") == "base64"
    vectors = [vector_of(one, seed) for one in inputs]
    shown = [base64.b64encode(one).decode() if is_packed else one.tolist() for one in vectors]
    data = [{"index": index, "embedding": one} for index, one in enumerate(shown)][::-1]
    return Whole(
        200, {"data": data} | {"usage": {"prompt_tokens": sum(map(len, inputs))} if has_usage else None}
    )


def reranking(call, **more):
    """A longer document is better."""
    if not call.path.endswith("/rerank"):
        return NO_SUCH_ROUTE
    results = [
        {"index": at, "relevance_score": len(one) / 4} for at, one in enumerate(call.body["documents"])
    ]
    return Whole(200, {"results": sorted(results, key=lambda one: -one["relevance_score"])} | more)


def embed(tenant, inputs="abc", model=EMBEDDER, headers=None, **fields):
    return tenant.post("/embeddings", json={"model": model, "input": inputs} | fields, headers=headers or {})


def rerank(tenant, documents=("ab", "cdef"), model=RERANKER, **fields):
    return tenant.post("/rerank", json={"model": model, "query": "q", "documents": documents} | fields)


def vectors_in(response):
    return np.array([one["embedding"] for one in response.raise_for_status().json()["data"]], "<f4")
