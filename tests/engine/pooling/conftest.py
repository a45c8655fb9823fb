import pytest

from harness.encoders import write_embedder, write_reranker


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    return write_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    return write_reranker(tmp_path_factory.mktemp("reranker"))
