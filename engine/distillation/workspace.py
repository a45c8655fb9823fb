"""The output folder. Until the head is written, it holds all that a killed run needs to go on."""

import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from saltgate.engine.errors import ModelError

_WORK = "unfinished"
_RECORD = "run.json"
_PARTIAL = "partial"
_CONFIG = "config.json"
_WEIGHTS = "model.safetensors"


class RunRecord(msgspec.Struct):
    """What a run is for, and how far it has come."""

    model: str
    prompts: str  # their hash
    seconds: float = 0
    reply_files: int = 0
    training_began: float | None = None  # at so many seconds


class Workspace:
    """Each file appears whole or not at all."""

    def __init__(self, folder: Path, wanted: RunRecord) -> None:
        self._folder = folder
        self._work = folder / _WORK
        self.record = self._earlier_record() or wanted
        if self.record is wanted and (folder / _CONFIG).exists() and (folder / _WEIGHTS).exists():
            raise ModelError(
                f"{folder} holds a finished head or a model; choose another folder, or remove it"
            )
        if self.record is wanted and {*folder.iterdir(), *self._work.glob("*")} - {
            self._work,
            self._work / _PARTIAL,
        }:
            raise ModelError(f"{folder} holds other files; choose a folder that is new or empty")
        if self.record.model != wanted.model:
            raise ModelError(
                f"{folder} holds an unfinished head for {self.record.model}; choose another folder"
            )
        if self.record.prompts != wanted.prompts:
            raise ModelError(f"{folder} holds an unfinished head from other prompts; choose another folder")

    def __contains__(self, name: str) -> bool:
        return (self._work / f"{name}.safetensors").exists()

    @property
    def free_bytes(self) -> int:
        return shutil.disk_usage(self._folder).free

    def read(self, name: str) -> dict[str, Tensor]:
        """The tensors map the file, so they take no memory that the system cannot take back."""
        return load_file(self._work / f"{name}.safetensors")

    def write(self, name: str, tensors: dict[str, Tensor]) -> None:
        self._save(self._work / f"{name}.safetensors", tensors)

    def remove(self, name: str) -> None:
        (self._work / f"{name}.safetensors").unlink()

    def save_record(self) -> None:
        self._replace(self._work / _RECORD, lambda path: path.write_bytes(msgspec.json.encode(self.record)))

    def finish(self, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self._save(self._folder / _WEIGHTS, tensors)
        text = msgspec.json.format(msgspec.json.encode(config)) + b"\n"
        self._replace(self._folder / _CONFIG, lambda path: path.write_bytes(text))
        (self._work / _RECORD).unlink()  # first, so that no run resumes from a part of the files
        shutil.rmtree(self._work)

    def _earlier_record(self) -> RunRecord | None:
        with suppress(FileNotFoundError, msgspec.DecodeError):
            return msgspec.json.decode((self._work / _RECORD).read_bytes(), type=RunRecord)
        return None

    def _save(self, path: Path, tensors: dict[str, Tensor]) -> None:
        whole = {name: one.contiguous() for name, one in tensors.items()}
        self._replace(path, lambda partial: save_file(whole, partial, metadata={"format": "pt"}))

    def _replace(self, path: Path, write: Callable[[Path], object]) -> None:
        self._work.mkdir(exist_ok=True)
        write(partial := self._work / _PARTIAL)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.chmod(self._work.stat().st_mode & 0o666)  # safetensors writes for the owner alone
        partial.replace(path)


@contextmanager
def opened(folder: Path, wanted: RunRecord) -> Iterator[Workspace]:
    """Locks the folder. Raises `ModelError` if it holds anything else, or cannot be written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield Workspace(folder, wanted)
        finally:
            os.close(descriptor)
    except BlockingIOError:
        raise ModelError(f"another run is writing to {folder}") from None
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot make a head in {folder}: {error}") from error
