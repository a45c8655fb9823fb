"""What a start imports, and what runs while the model loads."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from harness.programs import free_port, wait_for
from saltgate.gateway.cli import saltgate
from saltgate.gateway.embedded import embedded_database_url
from saltgate.gateway.store import migrate
from tests.support.server import SALTGATE

OF_WORKERS = {"jinja2", "litestar", "numpy", "opentelemetry", "redis", "tokenizers"}
# Stops the server at its call of a function, and prints what it has imported by then.
UNTIL = """
import sys, {module}
def stop(*_):
    print("Imported:", *sys.modules)
    sys.exit()
{module}.{function} = stop
from saltgate.gateway.entry import main
main()
"""


@pytest.mark.parametrize(
    ("place", "unneeded"),
    [
        ("saltgate.engine.process.spawning.spawn", {"sqlalchemy", "structlog", "granian"}),
        ("saltgate.gateway.server.serve._run_http", set()),
    ],
    ids=["before the engine", "before the workers"],
)
def test_a_later_start_imports_only_what_it_needs(tmp_path, tiny_model, place, unneeded):
    migrate(embedded_database_url(tmp_path))
    module, _, function = place.rpartition(".")
    command = [sys.executable, "-c", UNTIL.format(module=module, function=function), "serve", "--port", "0"]
    command += ["--data-dir", tmp_path, "--model", tiny_model]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    imported = set(output.partition("Imported:")[2].split())
    assert "click" in imported
    assert imported & {*unneeded, *OF_WORKERS, "alembic", "torch"} == set()


def test_each_command_is_listed_under_its_own_name():
    assert [one.name for one in saltgate.commands.values()] == list(saltgate.commands)


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGINT, 1), (signal.SIGTERM, 0), ("bad model", 1)])
def test_a_worker_starts_while_the_model_loads_and_leaves_nothing_if_that_ends(
    tmp_path, tiny_model, ending, status
):
    model, port, log = shutil.copytree(tiny_model, tmp_path / "model"), free_port(), tmp_path / "log"
    (pipe := model / "generation_config.json").unlink()
    os.mkfifo(pipe)  # so the engine waits in the middle of its load
    command = [SALTGATE, "serve", "--port", str(port), "--data-dir", tmp_path, "--model", model]
    with log.open("w") as output:
        server = subprocess.Popen(command, cwd=tmp_path, stdout=output, stderr=output, start_new_session=True)

    def once_the_engine_reads():
        assert server.poll() is None, log.read_text()
        with suppress(OSError):
            return os.fdopen(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "w")

    def has_a_worker():
        workers = [
            one for one in psutil.Process(server.pid).children() if "spawn_main" in " ".join(one.cmdline())
        ]
        return workers and os.getsid(workers[0].pid) == workers[0].pid

    try:
        with wait_for(once_the_engine_reads) as settings:
            wait_for(has_a_worker)
            children = psutil.Process(server.pid).children()
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(("127.0.0.1", port))
            if ending == "bad model":
                settings.write("[]")
                settings.close()
            else:
                os.killpg(server.pid, ending)
            assert server.wait(60) == status
    finally:
        server.kill()
    wait_for(lambda: not any(one.is_running() and one.status() != psutil.STATUS_ZOMBIE for one in children))
    assert "Traceback" not in log.read_text()
    assert ("must hold a JSON object" in log.read_text()) == (ending == "bad model")
    assert list(tmp_path.rglob("*.spool")) == []
