"""Throw-away PostgreSQL, PgBouncer, Redis, nginx and llama.cpp servers on loopback."""

import os
import pwd
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import httpx
import psycopg
import redis

T = TypeVar("T")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def wait_for(condition: Callable[[], T], seconds: float = 60) -> T:
    """The first true result of `condition`, which is asked less often the longer it takes."""
    start = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - start
        assert waited < seconds, f"still not true after {seconds} s"
        time.sleep(min(0.02 + waited / 20, 0.25))
    return result


def write_certificate(folder: Path) -> tuple[Path, Path]:
    """A self-signed one for 127.0.0.1, and its key."""
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    return certificate, key


def postgres_folder() -> Path | None:
    if on_path := shutil.which("initdb"):
        return Path(on_path).resolve().parent
    return max((path.parent for path in Path("/usr/lib/postgresql").glob("*/bin/initdb")), default=None)


def redis_program() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")


def valkey_program() -> str | None:
    return shutil.which("valkey-server")


def pgbouncer_program() -> str | None:
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


def _unprivileged_in(folder: str) -> dict[str, Any]:
    """Options for `subprocess`, because PostgreSQL and PgBouncer refuse to run as root."""
    if os.geteuid():
        return {"cwd": folder}
    nobody = pwd.getpwnam("nobody")
    os.chown(folder, nobody.pw_uid, nobody.pw_gid)
    return {"cwd": folder, "user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


class Postgres:
    def __init__(self, folder: str, standby_of: "Postgres | None" = None) -> None:
        self.port = free_port()
        self.data = Path(folder) / "data"
        self._programs = postgres_folder() or sys.exit("PostgreSQL is not installed")
        self._as_user = _unprivileged_in(folder)
        if standby_of:
            options = [*standby_of._address, "--pgdata=data", "--checkpoint=fast", "--no-sync"]
            self._run("pg_basebackup", *options, **self._as_user)
            self._follow(standby_of)
        else:
            options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"]
            self._run("initdb", *options, "data", **self._as_user)

    def start(self) -> None:
        options = ["-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        self.process = subprocess.Popen(
            [self._programs / "postgres", *options], stderr=subprocess.DEVNULL, **self._as_user
        )
        is_ready = [str(self._programs / "pg_isready"), "--quiet", *self._address]
        wait_for(lambda: subprocess.run(is_ready).returncode == 0)

    def stop(self, *, crash: bool = False) -> None:
        """After a `crash`, the next start recovers from the write-ahead log."""
        self.process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
        self.process.wait(30)

    def configure(self, **settings: object) -> None:
        """For the next start."""
        with (self.data / "postgresql.conf").open("a") as file:
            file.writelines(f"{name} = '{value}'\n" for name, value in settings.items())

    def fail_over_to(self, standby: "Postgres") -> None:
        """This one comes back as a standby, which answers as a reader, before the other is promoted."""
        wait_for(lambda: self.run("SELECT 1 FROM pg_stat_replication WHERE state = 'streaming'"))
        self.stop()
        self._follow(standby)
        self.start()
        standby.run("SELECT pg_promote()")

    def run(self, statement: str) -> str:
        return self._run("psql", *self._address, "--no-psqlrc", "--tuples-only", "--command", statement)

    def new_database(self, copy_of: str = "template1") -> str:
        name = f"test_{uuid.uuid4().hex}"
        self._execute(f"CREATE DATABASE {name} TEMPLATE {copy_of.rpartition('/')[2]}", self._fast_copy)
        return f"postgresql://postgres@127.0.0.1:{self.port}/{name}"

    def drop_database(self, url: str) -> None:
        self._execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    @property
    def _fast_copy(self) -> str:
        """From version 15 on, a database is by default copied page by page through the write-ahead log."""
        return "STRATEGY file_copy" if int((self.data / "PG_VERSION").read_text()) >= 15 else ""

    def _execute(self, *words: str) -> None:
        with psycopg.connect(f"postgresql://postgres@127.0.0.1:{self.port}", autocommit=True) as connection:
            connection.execute(" ".join(words))

    @property
    def _address(self) -> list[str]:
        return ["-h", "127.0.0.1", "-p", str(self.port), "-U", "postgres"]

    def _follow(self, primary: "Postgres") -> None:
        source = f"host=127.0.0.1 port={primary.port} user=postgres"
        self.configure(primary_conninfo=source, wal_retrieve_retry_interval="100ms", wal_keep_size="256MB")
        (self.data / "standby.signal").touch()

    def _run(self, program: str, *arguments: str, **as_user: Any) -> str:
        command = [str(self._programs / program), *arguments]
        return str(subprocess.check_output(command, text=True, **as_user)).strip()


@contextmanager
def running_postgres(standby_of: Postgres | None = None, **settings: object) -> Iterator[Postgres]:
    with tempfile.TemporaryDirectory(prefix="saltgate-postgres-") as folder:
        server = Postgres(folder, standby_of)
        server.configure(**settings)
        server.start()
        try:
            yield server
        finally:
            server.stop()


@contextmanager
def running_pgbouncer(postgres: Postgres) -> Iterator[int]:
    """Its port. It pools by transaction, and hands out its sessions in turn."""
    program, port = pgbouncer_program() or sys.exit("PgBouncer is not installed"), free_port()
    with tempfile.TemporaryDirectory(prefix="saltgate-pgbouncer-") as folder:
        Path(folder, "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\nserver_round_robin = 1\n"
        )
        command = [program, "--quiet", "pgbouncer.ini"]
        with subprocess.Popen(command, **_unprivileged_in(folder)) as process:
            try:
                wait_for(lambda: _listens(port))
                yield port
            finally:
                process.kill()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Redis:
    """It keeps nothing on disk, unless it is told to SAVE."""

    def __init__(
        self, folder: str, *options: str, program: str | None = None, sentinel_config: Path | None = None
    ) -> None:
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self._program = program
        role = [str(sentinel_config), "--sentinel"] if sentinel_config else ["--save", ""]
        self._options = [*role, "--bind", "127.0.0.1", "--port", str(self.port), "--dir", folder, *options]

    def start(self) -> None:
        program = self._program or redis_program() or sys.exit("Redis is not installed")
        self.process = subprocess.Popen([program, *self._options], stdout=subprocess.DEVNULL)
        wait_for(self._answers)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    def run(self, *command: str) -> Any:
        with redis.Redis.from_url(self.url, protocol=2) as client:
            return client.execute_command(*command)

    def info(self, section: str) -> dict[str, Any]:
        return dict(self.run("INFO", section))

    def _answers(self) -> bool:
        try:
            return bool(self.run("PING"))
        except redis.ConnectionError:
            return False


@contextmanager
def running_redis(*options: str, program: str | None = None) -> Iterator[Redis]:
    with tempfile.TemporaryDirectory(prefix="saltgate-redis-") as folder:
        server = Redis(folder, *options, program=program)
        server.start()
        try:
            yield server
        finally:
            server.stop()


def nginx_program() -> str | None:
    return shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")


@contextmanager
def running_nginx(rules: str, certificate: Path, key: Path) -> Iterator[str]:
    """Its URL. It ends TLS, and `rules` are the rest of its one server's block."""
    program, port = nginx_program() or sys.exit("nginx is not installed"), free_port()
    with tempfile.TemporaryDirectory(prefix="saltgate-nginx-") as folder:
        kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
        buffers = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
        tls = f"ssl_certificate {certificate}; ssl_certificate_key {key};"
        user = "" if os.geteuid() else "user root;"  # its default one has no group on Debian
        (config := Path(folder, "nginx.conf")).write_text(
            f"{user} daemon off; master_process off; pid {folder}/pid; events {{}}\n"
            f"http {{ access_log off; {buffers} server {{ listen 127.0.0.1:{port} ssl; {tls} {rules} }} }}"
        )
        with subprocess.Popen([program, "-e", "stderr", "-c", str(config)]) as process:
            try:
                wait_for(lambda: process.poll() is not None or _listens(port))
                assert process.poll() is None, "nginx did not start"
                yield f"https://127.0.0.1:{port}"
            finally:
                process.kill()


def llama_server_program() -> str | None:
    return shutil.which("llama-server")


@contextmanager
def running_llama_server(model: Path, *options: str) -> Iterator[str]:
    """Its base URL, once it has loaded the GGUF file `model`."""
    program, port = llama_server_program() or sys.exit("llama.cpp is not installed"), free_port()
    command = [program, "--model", str(model), "--host", "127.0.0.1", "--port", str(port), "--offline"]
    command += ["--no-webui", "--threads", "1", *options]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            url = f"http://127.0.0.1:{port}"
            wait_for(lambda: process.poll() is not None or _is_healthy(url))
            assert process.poll() is None, f"this failed: {shlex.join(command)}"
            yield f"{url}/v1"
        finally:
            process.kill()


def _is_healthy(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False
