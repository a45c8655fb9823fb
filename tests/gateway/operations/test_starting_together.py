import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from saltgate import migrations
from saltgate.gateway.store import with_database
from tests.support.commands import said
from tests.support.databases import execute
from tests.support.server import serve_upstream

# It has loaded its code by the time that it waits, so that all really start at once.
AT_A_SIGNAL = "from saltgate.gateway.cli import saltgate; print(flush=True); input(); saltgate()"


def test_of_processes_that_start_together_one_migrates(new_database_url, tmp_path):
    command = [sys.executable, "-c", AT_A_SIGNAL, "migrate", "--database-url", new_database_url()]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    processes = [subprocess.Popen(command, cwd=tmp_path, text=True, **pipes) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * 3, outputs
    assert sorted("Migrated" in one for one in outputs) == [False, False, True], outputs


def test_gateways_that_start_together_provision_once(postgres, redis_url, upstream, tmp_path):
    url = postgres.new_database()

    def start(name):
        (tmp_path / name).mkdir()
        server = serve_upstream(tmp_path / name, upstream, "--database-url", url, "--redis-url", redis_url)
        return stack.enter_context(server)

    with ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            servers = list(pool.map(start, "abc"))
        [admin_key] = filter(None, (server.admin_key for server in servers))
        for server in servers:
            server.admin_key = admin_key
            assert [len(server.admin("GET", path).json()["data"]) for path in ("/prices", "/tenants")] == [
                1,
                1,
            ]
        assert len({folder.name for folder in tmp_path.glob("*/data/spool/*")}) == 1
        assert execute(url, "SELECT count(*) FROM admin_keys") == [(1,)]


def test_migrate_only_migrates(run, tmp_path):
    url, head = f"sqlite:///{tmp_path}/old.db", migrations.revisions()[0]
    with_database(url, lambda database: migrations.upgrade(database, "0009"))
    assert f"from format 0009 to {head}" in said(run(f"migrate --database-url {url}"))
    assert f"has format {head} already" in said(run(f"migrate --database-url {url}"))
    assert execute(url, "SELECT id FROM admin_keys UNION SELECT id FROM tenants") == []
