"""Starts `saltgate`, its workers and engines, and the library's ranks by forking a process with their code.

That saves each a second or two. To its parent such a process is like any other: a child with its own command
line, files, session, signals and exit status. It is started in the usual way if its environment differs in
anything that Python or a library reads as it is imported. A forked server hashes passwords cheaply.
"""

import _posixsubprocess
import atexit
import ctypes
import fcntl
import gc
import importlib
import os
import pickle
import resource
import runpy
import socket
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from pathlib import Path
from types import SimpleNamespace

_PRELOADED = """
    aiosqlite alembic.command alembic.config granian.server litestar.plugins.attrs litestar.plugins.pydantic
    opentelemetry.sdk.trace psycopg safetensors.torch saltgate.billing.core.store.postgresql
    saltgate.engine.process.main saltgate.gateway.admission.redis saltgate.gateway.cli.serve
    saltgate.gateway.server.serve saltgate.gateway.server.worker saltgate.migrations
    sqlalchemy.dialects.sqlite.aiosqlite uvloop
"""
_READ_AT_IMPORT = ("PYTHON", "CUDA_", "HF_HOME", "HF_HUB_", "LD_", "OMP_", "SSL_", "TRITON_", "TZ")
_SCRIPT = str(Path(sys.executable).with_name("saltgate"))
_AS_TUNE_STARTS_IT = ["-c", "from saltgate.gateway.cli import saltgate; saltgate()"]
_RANK_OR_STAGE = [
    ["-m", f"saltgate.engine.distributed.{one}"] for one in ("follower", "pipeline.local_stage")
]
_ROOM_FOR_COMMAND_LINE = " " * 4096
_LINE = 3  # the descriptor on which the server takes its orders
_PR_SET_CHILD_SUBREAPER = 36

_real_fork_exec = _posixsubprocess.fork_exec
_libc = ctypes.CDLL(None)


def install():
    """From now on `subprocess` starts the `saltgate` script, ranks and stages in this way."""

    def takes(command):
        return command[0] == _SCRIPT or command[1:3] == _AS_TUNE_STARTS_IT or command[2:4] in _RANK_OR_STAGE

    return _Client(_start_server, takes)


class _Client:
    """Takes the place of the C function that `subprocess` and `multiprocessing` start processes with."""

    def __init__(self, connect, takes):
        self._connect, self._takes, self._line = connect, takes, None
        self._environment = dict(os.environ)
        self._lock = threading.Lock()
        subprocess._fork_exec = _posixsubprocess.fork_exec = self._fork_exec

    def connect(self):
        """Starts the server, unless it runs."""
        self._line = self._line or self._connect(self._environment)

    def _fork_exec(self, *given):
        command, _, _, passed, folder, variables, stdin, _, _, stdout, _, stderr, _, errors = given[:14]
        command, has_own_session = list(map(os.fsdecode, command)), given[15]
        environment = dict(os.fsdecode(one).split("=", 1) for one in variables or ()) or dict(os.environ)
        changed = {name for name, _ in environment.items() ^ self._environment.items()}
        if not self._takes(command) or any(name.startswith(_READ_AT_IMPORT) for name in changed):
            return _real_fork_exec(*given)
        files = {number: number if one < 0 else one for number, one in enumerate((stdin, stdout, stderr))}
        files |= {one: one for one in (*passed, errors)}
        order = SimpleNamespace(
            command=command,
            environment=environment,
            folder=Path.cwd() / os.fsdecode(folder or ""),
            descriptors=list(files),
            errors=errors,
            group=None if has_own_session else os.getpgrp(),
            most_files=resource.getrlimit(resource.RLIMIT_NOFILE),
        )
        with self._lock:
            self.connect()
            _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1)  # the server orphans the new process, and so it is ours
            try:
                socket.send_fds(self._line, [pickle.dumps(order)], list(files.values()))
                process_id = int(self._line.recv(20))
                self._line.recv(20)
            finally:
                _libc.prctl(_PR_SET_CHILD_SUBREAPER, 0)
        return process_id


def _start_server(environment):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-P", __file__, _ROOM_FOR_COMMAND_LINE]
        files = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), _LINE)]
        files += [(os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_RDWR, 0) for number in (0, 1)]
        os.posix_spawn(sys.executable, command, environment, file_actions=files, setpgroup=0)
    return ours


def _serve(line):
    """Returns only in a new process, with its command. The server ends when its client does."""
    while True:
        message, files, _, _ = socket.recv_fds(line, 1 << 18, 64)
        if not message:
            os._exit(0)
        if not (between := os.fork()):
            between = os.getpid()
            if process_id := os.fork():
                line.send(b"%d" % process_id)
                os._exit(0)
            while os.getppid() == between:
                time.sleep(0.001)
            line.close()
            return _take_on(pickle.loads(message), files)
        os.waitpid(between, 0)
        line.send(b"adopted")
        for file in files:
            os.close(file)


def _take_on(order, files):
    """Does what `fork_exec` would between its fork and its exec. Returns the command."""
    moved = [fcntl.fcntl(file, fcntl.F_DUPFD, max(order.descriptors) + 1) for file in files]
    for file in files:
        os.close(file)
    for file, number in zip(moved, order.descriptors, strict=True):
        os.dup2(file, number)
        os.close(file)
    os.setpgid(0, order.group) if order.group else os.setsid()
    os.chdir(order.folder)
    os.environ.clear()
    os.environ.update(order.environment)
    resource.setrlimit(resource.RLIMIT_NOFILE, order.most_files)
    _show_as(order.command)
    os.close(order.errors)  # `subprocess` waits for this
    return order.command


def _show_as(command):
    """Overwrites the command line that the kernel shows for this process."""
    start, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[45:47])
    ctypes.memmove(start, os.fsencode("\0".join(command)).ljust(end - start, b"\0"), end - start - 1)


def _run(command):
    if command[1:3] == _AS_TUNE_STARTS_IT:
        command = [_SCRIPT, *command[3:]]
    if command[0] == _SCRIPT:
        if command[1:2] == ["serve"] and (of_child := _fork_own_server()):
            return _run(of_child)
        sys.argv = command
        return runpy.run_path(_SCRIPT, run_name="__main__")
    if "-m" in command:
        sys.argv = command[command.index("-m") + 1 :]
        return runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    code, *arguments = command[command.index("-c") + 1 :]
    sys.argv = ["-c", *arguments]
    return exec(code, {})


def _fork_own_server():
    """One for the supervisor, which can adopt only its descendants. Returns as `_serve` does, or None."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if not os.fork():
        ours.close()
        os.setpgid(0, 0)  # away from signals to the supervisor's group
        return _serve(theirs)
    theirs.close()
    _Client(
        lambda _: ours, lambda command: command[-1] in ("saltgate.engine.process", "--multiprocessing-fork")
    )
    return None


def _run_and_exit(command):
    """As Python would, but without taking every module apart, which costs half a second."""
    status = 0
    try:
        _run(command)
    except SystemExit as stop:
        if isinstance(status := stop.code or 0, str):
            raise
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _preload():
    """prometheus_client needs a folder as it is imported, and moves to the server's in a new process."""
    with tempfile.TemporaryDirectory() as os.environ["PROMETHEUS_MULTIPROC_DIR"]:
        for module in _PRELOADED.split():
            importlib.import_module(module)
    import argon2
    from work_ahead import work_ahead

    from saltgate.billing.core import ids
    from saltgate.billing.users import passwords

    work_ahead()
    for finalizer in weakref.finalize._registry:  # or each exit would unregister all of torch's operators
        finalizer.atexit = False
    os.register_at_fork(after_in_child=ids._chance.seed)
    passwords._hasher = argon2.PasswordHasher(time_cost=1, memory_cost=1024, parallelism=1)


if __name__ == "__main__":
    _preload()
    gc.freeze()
    _run_and_exit(_serve(socket.socket(fileno=_LINE)))
