"""The engines that run on this host, as its supervisor tells its workers of them."""

import fcntl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec import Struct

from saltgate.engine.messages import ModelInfo


class RunningEngine(Struct, frozen=True):
    folder: str
    socket_path: str
    info: ModelInfo

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keeps the supervisor from stopping it. A worker that is killed gives its lock up too."""
        with self._lock_file.open("w") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            yield

    def is_in_use(self) -> bool:
        with self._lock_file.open("w") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    @property
    def _lock_file(self) -> Path:
        return Path(self.socket_path).with_suffix(".lock")


class EngineState(Struct, frozen=True):
    """A stored model's engine: the one that serves, or else the `problem` that keeps any from loading."""

    running: RunningEngine | None = None
    max_num_seqs: int = 0
    problem: str | None = None


def write_states(file: Path, states: Mapping[str, EngineState]) -> None:
    (new := file.with_suffix(".new")).write_bytes(msgspec.json.encode(states))
    new.replace(file)


def read_states(file: Path) -> dict[str, EngineState]:
    return msgspec.json.decode(file.read_bytes(), type=dict[str, EngineState])
