import os
import shutil

import pytest
import torch
from click.testing import CliRunner

from billing.clock import system_clock
from gateway.cli import saltgate
from harness import programs
from tests.support import own_network
from tests.support.receiver import SECRET_TEXT, running_receiver
from tests.support.server import serve_tiny, serve_upstream
from tests.support.stripe_server import KEY, WEBHOOK_SECRET, running_stripe
from tests.support.upstream import running_upstream

# Triton reads this when its kernels are defined. With a GPU they run for real.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # or boto3 would ask the network for credentials
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # each of the many servers would compile all its code again
for name in [name for name in os.environ if name.startswith("SALTGATE_")]:
    del os.environ[name]
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # its threads spin while they wait, and the other cores are taken


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """For xdist: tests that share a server or a file stay together, and the longest go first."""
    for item in items:
        database = item.callspec.params.get("new_database_url") if hasattr(item, "callspec") else None
        group = database if database and "server" in item.fixturenames else item.path.name
        group = "dialects" if "gateway" in item.fixturenames and "dialects" in item.path.parts else group
        item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=lambda item: item.path.name not in ("test_real_models.py", "test_packaging.py"))


def pytest_configure(config):
    config.pluginmanager.register(own_network)


def pytest_addoption(parser):
    parser.addoption(
        "--require-programs", action="store_true", help="fail, not skip, if a program is missing"
    )


@pytest.fixture(scope="session", autouse=True)
def own_data_folder(tmp_path_factory):
    """Quantized weights are kept in the default data folder."""
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("share"))


@pytest.fixture(scope="session")
def missing(pytestconfig):
    def report(what, how_to_install):
        (pytest.fail if pytestconfig.getoption("require_programs") else pytest.skip)(
            f"{what} is not installed ({how_to_install})"
        )

    return report


@pytest.fixture(scope="session")
def postgres(missing):
    if not programs.postgres_folder():
        missing("PostgreSQL", "apt-get install postgresql, or brew install postgresql")
    with programs.running_postgres() as server:
        yield server


@pytest.fixture(scope="session")
def redis_url(missing):
    if not programs.redis_program():
        missing("Redis", "apt-get install redis-server, or brew install redis")
    with programs.running_redis() as server:
        yield server.url


@pytest.fixture(scope="session", params=["sqlite", "postgresql"])
def new_database_url(request, tmp_path_factory):
    """Makes databases, empty or a `copy_of` another. Whatever uses it runs once for each kind."""

    def new_sqlite(copy_of=None):
        file = tmp_path_factory.mktemp("sqlite") / "saltgate.db"
        if copy_of:
            shutil.copy(copy_of.removeprefix("sqlite:///"), file)
        return f"sqlite:///{file}"

    return request.getfixturevalue("postgres").new_database if request.param == "postgresql" else new_sqlite


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from harness.checkpoints import write_checkpoint  # loads Triton, so not before its mode is set

    return write_checkpoint(tmp_path_factory.mktemp("tiny"))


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


@pytest.fixture
def server_with_stripe(tmp_path, upstream):
    env = {"STRIPE_KEY": KEY, "STRIPE_WEBHOOK_SECRET": WEBHOOK_SECRET, "ALERT_SECRET": SECRET_TEXT}
    env = {f"SALTGATE_{name}": value for name, value in env.items()}
    with running_stripe(system_clock) as stripe, running_receiver() as receiver:
        options = "--stripe-url", stripe.url, "--alert-url", receiver.url
        with serve_upstream(tmp_path, upstream, *options, env=env) as server:
            yield server, stripe.account, receiver
            assert [word for word in ("Traceback", *env.values()) if word in server.output] == []
