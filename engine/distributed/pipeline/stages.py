"""The earlier stages as the engine sees them: processes on its machine, or stages on the network."""

import logging
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from msgspec import Struct

from saltgate.engine.distributed.handshake import call
from saltgate.engine.distributed.lifetime import OnLoss
from saltgate.engine.distributed.pipeline.link import Link
from saltgate.engine.distributed.pipeline.messages import Activations, Join, StageReply
from saltgate.engine.errors import ModelError
from saltgate.engine.messages import Endpoint

CONNECT_SECONDS = 60
"""A stage that starts again answers only once it has loaded. The engine then tries anew."""

_STAGE = "saltgate.engine.distributed.pipeline.local_stage"
_SILENT_SECONDS = 30

_log = logging.getLogger(__name__)


@dataclass
class RemoteStages:
    """Where the earlier stages listen. Their own supervisors watch them, so waiting for them is no hang."""

    endpoints: list[Endpoint]
    key: bytes
    while_waiting: Callable[[], object] = lambda: None


class Stages:
    """The links to the earlier stages. If one ends before `stop`, all are closed and `on_loss` is called."""

    _to_first: Link
    _from_last: Link

    def __init__(self, remote: RemoteStages | None) -> None:
        self.remote = remote
        self.on_loss: OnLoss = None
        self._commands: list[Link] = []
        self._links: list[Link] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._asking, self._stopping = threading.Lock(), threading.RLock()
        self._cause: str | None = None

    def spawn(self, count: int) -> None:
        """Starts so many stages on this machine. They have pairs of sockets, and listen on nothing."""
        ring = [socket.socketpair() for _ in range(count + 1)]
        self._to_first, self._from_last = self._link(ring[0][0], 0), self._link(ring[-1][1], count - 1)
        for stage in range(count):
            ours, theirs = socket.socketpair()
            self._commands.append(self._link(ours, stage))
            with ExitStack() as passed:
                ends = theirs, ring[stage][1], ring[stage + 1][0]
                descriptors = [passed.enter_context(one).fileno() for one in ends]
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", _STAGE, *map(str, descriptors)],
                    stdin=subprocess.DEVNULL,
                    pass_fds=descriptors,
                    start_new_session=True,  # Ctrl-C is for the engine to deal with
                )
            self._processes.append(process)
            threading.Thread(target=process.wait, daemon=True).start()

    def connect(self, remote: RemoteStages) -> None:
        def join(stage: int, message: Join, silent_seconds: float | None = None) -> Link:
            host, port = endpoint = remote.endpoints[stage]
            try:
                connection = call(endpoint, remote.key, time.monotonic() + CONNECT_SECONDS)
            except OSError as error:
                raise ModelError(f"cannot reach stage {stage} at {host}:{port}: {error}") from error
            (link := self._link(connection, stage, silent_seconds)).send(message)
            return link

        # From the last, so that each stage is told only of one that answers already.
        following = [*remote.endpoints[1:], None]
        for stage in reversed(range(len(following))):
            self._commands.insert(0, join(stage, Join("commands", following[stage]), _SILENT_SECONDS))
        self._to_first, self._from_last = join(0, Join("inputs")), join(len(following) - 1, Join("outputs"))

    def tell(self, stage: int, command: Struct) -> None:
        self._commands[stage].send(command)

    def reply(self, stage: int) -> StageReply:
        with self.lockstep():
            reply: StageReply = self._commands[stage].receive(StageReply)
        if reply.error:
            raise ModelError(f"stage {stage}: {reply.error}")
        return reply

    def ask(self, stage: int, command: Struct) -> StageReply:
        """Any thread may call this."""
        with self._asking:
            self.tell(stage, command)
            return self.reply(stage)

    def send(self, activations: Activations) -> None:
        with self.lockstep():
            self._to_first.send(activations)

    def receive(self, number: int) -> Activations:
        while_waiting = self.remote.while_waiting if self.remote else lambda: None
        with self.lockstep():
            activations: Activations = self._from_last.receive(Activations, while_waiting)
            if activations.number != number:
                raise ModelError(f"micro-batch {activations.number} came in place of {number}")
        return activations

    @contextmanager
    def lockstep(self) -> Iterator[None]:
        """Guards work that all stages take part in. If it fails they are out of step, and are stopped."""
        if self._cause:
            raise ModelError(self._cause)
        try:
            yield
        except BaseException as error:
            was_running = self.stop(f"the stages were stopped after {error!r}; load the model again")
            if isinstance(error, EOFError) and not was_running:
                raise ModelError(self._cause) from error
            raise

    def stop(self, cause: str = "the stages were stopped") -> bool:
        """Ends the stages, which hold nothing worth saving. Returns whether they were still running."""
        with self._stopping:
            was_running, self._cause = not self._cause, self._cause or cause
        for process in self._processes:
            process.kill()
        for link in self._links:
            link.close()
        return was_running

    def _link(self, connection: socket.socket, stage: int, silent_seconds: float | None = None) -> Link:
        self._links.append(link := Link(connection, partial(self._lose, stage), silent_seconds))
        return link

    def _lose(self, stage: int) -> None:
        with self._stopping:  # until `on_loss` returns, so that no other thread fails before it
            if not self._cause and self.on_loss:
                _log.error("a stage ended, or does not answer: number %s", stage)
                self.on_loss()
            self.stop(f"stage {stage} of the model ended, or does not answer")
