"""Throw-away PostgreSQL and Redis servers on loopback."""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import redis


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for(condition, seconds=30):
    """The first true result of `condition`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        time.sleep(0.02)
    return result


def postgres_folder():
    if on_path := shutil.which("initdb"):
        return Path(on_path).resolve().parent
    return max((path.parent for path in Path("/usr/lib/postgresql").glob("*/bin/initdb")), default=None)


def redis_program():
    return shutil.which("redis-server") or shutil.which("valkey-server")


class Postgres:
    def __init__(self, folder):
        self.port = free_port()
        self._folder = folder
        self._programs = postgres_folder()
        self._as_user = {"cwd": folder}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            nobody = pwd.getpwnam("nobody")
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            self._as_user |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"]
        subprocess.run(
            [self._programs / "initdb", *options, "data"], check=True, capture_output=True, **self._as_user
        )

    def start(self):
        command = [
            self._programs / "postgres",
            "-D",
            "data",
            "-h",
            "127.0.0.1",
            "-p",
            str(self.port),
            "-k",
            "",
        ]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL, **self._as_user)
        wait_for(lambda: self._client("pg_isready").returncode == 0)

    def stop(self):
        self._process.send_signal(signal.SIGINT)
        self._process.wait(30)

    def new_database(self):
        name = f"test_{uuid.uuid4().hex}"
        self._client("createdb", name).check_returncode()
        return f"postgresql://postgres@127.0.0.1:{self.port}/{name}"

    def _client(self, program, *arguments):
        address = ["-h", "127.0.0.1", "-p", str(self.port), "-U", "postgres"]
        return subprocess.run([self._programs / program, *address, *arguments], capture_output=True)


@contextmanager
def running_postgres():
    with tempfile.TemporaryDirectory(prefix="saltgate-postgres-") as folder:
        server = Postgres(folder)
        server.start()
        try:
            yield server
        finally:
            server.stop()


@contextmanager
def running_redis():
    port = free_port()
    url = f"redis://127.0.0.1:{port}"
    command = [redis_program(), "--bind", "127.0.0.1", "--port", str(port), "--save", ""]

    def answers():
        try:
            with redis.Redis.from_url(url) as client:
                return client.ping()
        except redis.ConnectionError:
            return False

    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            wait_for(answers)
            yield url
        finally:
            process.terminate()
