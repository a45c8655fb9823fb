import pytest

from harness.programs import write_certificate
from tests.support.dialects import DIALECTS
from tests.support.families import FAMILIES
from tests.support.reciter import (
    ALIAS,
    HARMONY,
    HARMONY_CONTROL,
    HARMONY_SCRIPT,
    MODELS,
    RECITED_FAMILIES,
    RECITER,
    SCRIPT,
    UPSTREAM,
    UPSTREAM_ALIAS,
)
from tests.support.server import MODEL, serve_tiny


@pytest.fixture(scope="session")
def gateway(tiny_model, _upstream, tmp_path_factory):
    """Over HTTPS, for boto3: a random model, some that recite replies with tool calls, and an upstream."""
    from harness.checkpoints import write_reciter

    folder = tmp_path_factory.mktemp("dialects")
    reciter = write_reciter(tmp_path_factory.mktemp("reciter"), SCRIPT)
    (folder / "saltgate.toml").write_text(
        f'[models."{MODEL}"]\naliases = ["{ALIAS}"]\n[upstreams.{UPSTREAM}]\naliases = ["{UPSTREAM_ALIAS}"]\n'
        "takes_images = false\n"
    )
    others = "--model", reciter, "--served-model-name", RECITER, "--upstream", f"{UPSTREAM}={_upstream.url}"
    for name in RECITED_FAMILIES:
        family = FAMILIES[name]
        model = tmp_path_factory.mktemp("family")
        write_reciter(model, family.script, template=family.template, control=family.control)
        others += "--model", model, "--served-model-name", name
    model, template = tmp_path_factory.mktemp("harmony"), FAMILIES[HARMONY].template
    write_reciter(model, HARMONY_SCRIPT, template=template, control=HARMONY_CONTROL, end="<|call|>")
    others += "--model", model, "--served-model-name", HARMONY
    with serve_tiny(folder, tiny_model, *others, tls=write_certificate(folder)) as server:
        yield server
        assert "Traceback" not in server.output


@pytest.fixture
def customer(gateway):
    return gateway.new_tenant(models=MODELS)


@pytest.fixture(params=DIALECTS)
def dialect(request, customer, monkeypatch):
    return request.param(customer, monkeypatch)
