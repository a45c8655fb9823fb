import pytest

from tests.support.encoders import EMBEDDER, RERANKER
from tests.support.server import MODEL, Server


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    from harness.encoders import write_embedder, write_reranker

    new = tmp_path_factory.mktemp
    return {EMBEDDER: write_embedder(new("embedder")), RERANKER: write_reranker(new("reranker"))}


@pytest.fixture(scope="session")
def gateway(tmp_path_factory, tiny_model, checkpoints):
    """Three engines, one of each kind. In each encoder a letter is a token."""
    folder = tmp_path_factory.mktemp("retrieval")
    tables = (
        f'[models."{name}"]\nmodel = "{path}"\n' for name, path in ({MODEL: tiny_model} | checkpoints).items()
    )
    (folder / "saltgate.toml").write_text("".join(tables))
    with Server(folder, "--config", folder / "saltgate.toml", "--threads", 1) as server:
        yield server
        assert "Traceback" not in server.output


@pytest.fixture
def new_tenant(gateway):
    """A token of an encoder costs 0.001."""

    def new_tenant(*models, **fields):
        tenant = gateway.new_tenant(**fields)
        for model in models or (EMBEDDER, RERANKER):
            gateway.create("/prices", model=model, tenant_id=tenant.id, per_million={"input": "1000"})
        return tenant

    return new_tenant


@pytest.fixture
def tenant(new_tenant):
    return new_tenant()
