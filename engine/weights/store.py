"""Quantized matrices on disk: `<model's name>-<hash of its path>/v<format>-<kind>/<layer>.safetensors`.

A file's metadata has a stamp of the checkpoint's files, and a CRC-32 of its tensors. One that is stale or
damaged counts as missing, and is made again.
"""

import hashlib
import logging
import os
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from saltgate.engine.cache.files import make_private_folder
from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.config import EngineConfig
from saltgate.engine.errors import ModelError

FORMAT_VERSION = 1

_log = logging.getLogger(__name__)


def default_folder() -> Path:
    return platformdirs.user_data_path("saltgate") / "weights"


def weights_folder(config: EngineConfig) -> Path:
    return Path(config.weights_dir or default_folder()).expanduser()


class WeightStore:
    def __init__(self, root: Path, checkpoint: Checkpoint) -> None:
        place = hashlib.sha256(os.fsencode(checkpoint.folder)).hexdigest()[:16]
        self.folder = root / f"{checkpoint.name[:100]}-{place}"
        self._stamp = checkpoint.stamp()
        self._has_failed = False

    def get(self, kind: str, layer: str) -> dict[str, Tensor] | None:
        """A stored matrix's tensors, or `None`. They map the file, so whatever is kept must be a copy."""
        with suppress(OSError, SafetensorError), safe_open(self._path(kind, layer), "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if file.metadata() == self._metadata(tensors):
                return tensors
        return None

    def has_any(self, kind: str) -> bool:
        return any(self._path(kind, "").parent.glob("*.safetensors"))

    def check_writable(self, kind: str) -> None:
        with self._scratch(kind):
            pass

    def put(self, kind: str, layer: str, tensors: Mapping[str, Tensor]) -> None:
        own = {name: one.cpu().contiguous() for name, one in tensors.items()}
        with self._scratch(kind) as unnamed:
            save_file(own, unnamed, self._metadata(own))
            unnamed.replace(self._path(kind, layer))

    def offer(self, kind: str, layer: str, tensors: Mapping[str, Tensor]) -> None:
        """Stores a matrix that is quick to make again, so a failure is only logged."""
        try:
            if not self._has_failed:
                self.put(kind, layer, tensors)
        except ModelError as error:
            self._has_failed = True
            _log.warning("The next start will quantize again: %s", error)

    @contextmanager
    def _scratch(self, kind: str) -> Iterator[Path]:
        try:
            make_private_folder(folder := self._path(kind, "").parent)
            with tempfile.TemporaryDirectory(".new", dir=folder) as scratch:
                yield Path(scratch, "matrix")
        except (OSError, SafetensorError) as error:
            raise ModelError(
                f"cannot keep the {kind} weights in {self.folder}: {error}; choose another --weights-dir"
            ) from error

    def _path(self, kind: str, layer: str) -> Path:
        return self.folder / f"v{FORMAT_VERSION}-{kind}" / f"{layer}.safetensors"

    def _metadata(self, tensors: Mapping[str, Tensor]) -> dict[str, str]:
        checksum = 0
        for name, tensor in sorted(tensors.items()):
            checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
            checksum = zlib.crc32(tensor.view(torch.uint8).numpy().data, checksum)
        return {"checkpoint": self._stamp, "crc32": str(checksum)}
