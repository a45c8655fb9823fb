import pytest
from click.testing import CliRunner

from gateway.cli import saltgate
from tests.support.server import serve_tiny
from tests.support.upstream import running_upstream


@pytest.fixture(scope="session")
def server(new_database_url, tiny_model, tmp_path_factory, request):
    """On SQLite with limits in memory, and on PostgreSQL with Redis."""
    url = new_database_url()
    redis = ["--redis-url", request.getfixturevalue("redis_url")] if url.startswith("postgresql") else []
    with serve_tiny(tmp_path_factory.mktemp("server"), tiny_model, "--database-url", url, *redis) as server:
        yield server
        assert "Traceback" not in server.output


@pytest.fixture
def tenant(server):
    return server.new_tenant()


@pytest.fixture(scope="session")
def _upstream():
    with running_upstream() as upstream:
        yield upstream


@pytest.fixture
def upstream(_upstream):
    _upstream.reset()
    return _upstream


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a command line, on the data folder that a server in `tmp_path` has."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SALTGATE_DATA_DIR", str(tmp_path / "data"))
    return lambda line, **env: CliRunner().invoke(saltgate, line, env=env, catch_exceptions=False)
