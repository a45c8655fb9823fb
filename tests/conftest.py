"""Slow imports are inside the fixtures: xdist's controller and each `own_network` pytest load this too."""

import functools
import gc
import os
import shutil
from pathlib import Path

import pytest
import structlog
from click.testing import CliRunner

from harness import programs
from saltgate.billing.core.clock import system_clock
from tests.support import fork_server, own_network, scheduling, sweeps
from tests.support.receiver import SECRET_TEXT, running_receiver
from tests.support.server import serve_tiny, serve_upstream
from tests.support.upstream import running_upstream

collect_ignore = ["large"]  # they run only when they are named, as by `make test-large`

STARTUP_FOLDER = str(Path(__file__).parent / "support/startup")

os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [STARTUP_FOLDER, os.environ.get("PYTHONPATH")]))
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # or torch's idle threads would spin on cores that other tests need
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # or boto3 would ask the network for credentials
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # each of the many servers would compile all its code again
for name in [name for name in os.environ if name.startswith("SALTGATE_")]:
    del os.environ[name]
# By default a logged exception is drawn in colour with all its variables, which can take seconds.
structlog.configure(
    processors=[
        structlog.processors.add_log_level,
        structlog.dev.ConsoleRenderer(colors=False, exception_formatter=structlog.dev.plain_traceback),
    ]
)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores, because many tests wait for a timer or a disk."""
    return min(len(os.sched_getaffinity(0)) + 1, 5)


def pytest_configure(config):
    config.pluginmanager.register(own_network)
    config.pluginmanager.register(scheduling)
    config.pluginmanager.register(sweeps)


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    """Prepares a process that runs tests, which xdist's controller does not."""
    if session.config.pluginmanager.has_plugin("dsession"):
        return (yield)
    gc.disable()
    import torch

    # Triton reads this when its kernels are defined. With a GPU they run for real.
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)  # the other cores are taken
    try:
        return (yield)
    finally:
        gc.freeze()  # or each full collection would walk all that was imported
        gc.enable()


def pytest_addoption(parser):
    parser.addoption(
        "--require-programs", action="store_true", help="fail, not skip, if a program is missing"
    )


@pytest.fixture(scope="session", autouse=True)
def own_data_folder(tmp_path_factory):
    """Quantized weights are kept in the default data folder."""
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("share"))


@pytest.fixture(scope="session", autouse=True)
def forked_starts(own_data_folder):
    return fork_server.install()


@pytest.fixture(scope="session", autouse=True)
def _statements_compiled_once():
    from tests.support.statements import share_compiled_statements

    share_compiled_statements()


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
    # Autovacuum would start a process every minute for each of the hundreds of databases.
    with programs.running_postgres(fsync="off", full_page_writes="off", autovacuum="off") as server:
        yield server


@pytest.fixture(scope="session")
def redis_url(missing):
    if not programs.redis_program():
        missing("Redis", "apt-get install redis-server, or brew install redis")
    with programs.running_redis() as server:
        yield server.url


@pytest.fixture(scope="session")
def valkey(missing):
    return programs.valkey_program() or missing(
        "Valkey", "micromamba install valkey-server, or brew install valkey"
    )


@pytest.fixture(scope="session")
def valkey_url(valkey):
    with programs.running_redis(program=valkey) as server:
        yield server.url


@pytest.fixture(scope="session")
def npm_clients(missing):
    from tests.support.agents import PROGRAMS

    if not PROGRAMS.exists():
        missing("The set of clients from npm", "make clients")


@pytest.fixture(scope="session")
def _new_sqlite(tmp_path_factory):
    def new_sqlite(copy_of=None):
        file = tmp_path_factory.mktemp("sqlite") / "saltgate.db"
        if copy_of:
            shutil.copy(copy_of.removeprefix("sqlite:///"), file)
        return f"sqlite:///{file}"

    return new_sqlite


@pytest.fixture(scope="session", params=["sqlite", "postgresql"])
def new_database_url(request, _new_sqlite):
    """Makes databases, empty or a `copy_of` another. Whatever uses it runs once for each kind."""
    return request.getfixturevalue("postgres").new_database if request.param == "postgresql" else _new_sqlite


@functools.cache
def _migrated_template(new_database_url):
    from saltgate.gateway.store import migrate

    migrate(url := new_database_url())
    return url


@pytest.fixture
def copy_database(new_database_url, request):
    """Copies for one test. Those on PostgreSQL are then dropped, before their files reach the disk."""

    def copy_database(template):
        if (url := new_database_url(copy_of=template)).startswith("postgresql"):
            request.addfinalizer(functools.partial(request.getfixturevalue("postgres").drop_database, url))
        return url

    return copy_database


@pytest.fixture
def migrated_url(new_database_url, copy_database):
    """A new database in this release's format. It is a copy, so all have one installation id."""
    return copy_database(_migrated_template(new_database_url))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from harness.checkpoints import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def server(new_database_url, tiny_model, tmp_path_factory, request):
    """On SQLite with limits in memory, and on PostgreSQL with Redis."""
    url = new_database_url()
    redis = ["--redis-url", request.getfixturevalue("redis_url")] if url.startswith("postgresql") else []
    with serve_tiny(tmp_path_factory.mktemp("server"), tiny_model, "--database-url", url, *redis) as server:
        yield server
        assert "Traceback" not in server.output


@pytest.fixture(scope="session")
def self_service(postgres, redis_url, tmp_path_factory):
    from tests.support.self_service import running_self_service

    folder = tmp_path_factory.mktemp("self-service")
    with running_self_service(folder, postgres.new_database(), redis_url) as running:
        yield running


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
    from saltgate.gateway.cli import saltgate

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SALTGATE_DATA_DIR", str(tmp_path / "data"))
    return lambda line, **env: CliRunner().invoke(saltgate, line, env=env, catch_exceptions=False)


@pytest.fixture
def server_with_stripe(tmp_path, upstream):
    from tests.support.stripe_server import KEY, WEBHOOK_SECRET, running_stripe

    env = {"STRIPE_KEY": KEY, "STRIPE_WEBHOOK_SECRET": WEBHOOK_SECRET, "ALERT_SECRET": SECRET_TEXT}
    env = {f"SALTGATE_{name}": value for name, value in env.items()}
    with running_stripe(system_clock) as stripe, running_receiver() as receiver:
        options = "--stripe-url", stripe.url, "--alert-url", receiver.url
        with serve_upstream(tmp_path, upstream, *options, env=env) as server:
            yield server, stripe.account, receiver
            assert [word for word in ("Traceback", *env.values()) if word in server.output] == []


@pytest.fixture
def mailbox():
    from tests.support.mail import running_mailbox

    with running_mailbox() as running:
        yield running


@pytest.fixture
async def post(books, mailbox):
    """Turns mail on for the `books`."""
    from tests.support.mail import Post

    return await Post(books, mailbox).turn_on()
