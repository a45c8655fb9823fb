"""How the workers, which start while the models load, hear of the engines and that they may serve."""

import fcntl
from collections.abc import Mapping
from pathlib import Path

import msgspec

from saltgate.gateway.models.engines import RunningEngine


class Handover:
    """The supervisor's side: a file that stays locked until the engines are written to it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("wb")
        fcntl.flock(self._file, fcntl.LOCK_EX)

    def give(self, engines: Mapping[str, RunningEngine]) -> None:
        self._file.write(msgspec.json.encode(engines))
        self.close()

    def close(self) -> None:
        self._file.close()


def wait_for_engines(path: Path) -> dict[str, RunningEngine]:
    """A worker's side. It exits if the supervisor has died first."""
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        if not (given := file.read()):
            raise SystemExit
    return msgspec.json.decode(given, type=dict[str, RunningEngine])
