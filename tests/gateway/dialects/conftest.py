import pytest

from harness.programs import write_certificate
from tests.support.dialects import DIALECTS
from tests.support.reciter import ALIAS, MODELS, RECITER, SCRIPT, UPSTREAM, UPSTREAM_ALIAS
from tests.support.server import MODEL, serve_tiny


@pytest.fixture(scope="session")
def gateway(tiny_model, _upstream, tmp_path_factory):
    """Over HTTPS, for boto3: a random model, one that recites a reply with tool calls, and an upstream."""
    from harness.checkpoints import write_reciter

    folder = tmp_path_factory.mktemp("dialects")
    reciter = write_reciter(tmp_path_factory.mktemp("reciter"), SCRIPT)
    (folder / "saltgate.toml").write_text(
        f'[models."{MODEL}"]\naliases = ["{ALIAS}"]\n[upstreams.{UPSTREAM}]\naliases = ["{UPSTREAM_ALIAS}"]\n'
    )
    others = "--model", reciter, "--served-model-name", RECITER, "--upstream", f"{UPSTREAM}={_upstream.url}"
    with serve_tiny(folder, tiny_model, *others, tls=write_certificate(folder)) as server:
        yield server
        assert "Traceback" not in server.output


@pytest.fixture
def customer(gateway):
    return gateway.new_tenant(models=MODELS)


@pytest.fixture(params=DIALECTS)
def dialect(request, customer, monkeypatch):
    return request.param(customer, monkeypatch)
