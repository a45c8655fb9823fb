import pytest

from tests.support.server import serve_tiny


@pytest.fixture(scope="session")
def server(new_database_url, tiny_model, tmp_path_factory):
    with serve_tiny(
        tmp_path_factory.mktemp("server"), tiny_model, "--database-url", new_database_url()
    ) as server:
        yield server
        assert "Traceback" not in server.output


@pytest.fixture
def tenant(server):
    return server.new_tenant()
