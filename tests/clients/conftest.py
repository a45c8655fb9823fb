import pytest

from tests.support import sessions
from tests.support.server import MODEL, RATES, serve_tiny
from tests.support.upstream import listing

UPSTREAM = "remote/name"


@pytest.fixture(scope="session")
def scripted_model(tmp_path_factory):
    return sessions.write_model(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="session")
def gateway(scripted_model, _upstream, tmp_path_factory):
    """The scripted model on the engine, and the mock as an upstream. Each has an alias that Codex knows."""
    folder = tmp_path_factory.mktemp("clients")
    (folder / "saltgate.toml").write_text(
        f'[models."{MODEL}"]\naliases = ["gpt-5.5"]\n[upstreams."{UPSTREAM}"]\naliases = ["gpt-5.5-remote"]\n'
    )
    _upstream.models = listing("vllm", max_model_len=sessions.CONTEXT)
    options = "--upstream", f"{UPSTREAM}={_upstream.url}", "--max-model-len", sessions.CONTEXT
    with serve_tiny(folder, scripted_model, *options) as server:
        yield server
        assert "Traceback" not in server.output


@pytest.fixture
def upstream(upstream):
    upstream.models = listing("vllm", max_model_len=sessions.CONTEXT)
    return upstream


@pytest.fixture
def tenant(gateway, upstream):
    rates = RATES | {"cache_write": RATES["cache_write"] | {"30m": "1.25"}}
    return gateway.new_tenant(models=(MODEL, UPSTREAM), rates=rates, price={"implicit_ttl": "30m"})
