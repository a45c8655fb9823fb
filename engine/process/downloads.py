"""Downloads models for a supervisor, once it is known that they fit. It imports no torch."""

import subprocess
import sys
from collections.abc import Sequence

import msgspec

from saltgate.engine.checkpoints.checkpoint import Checkpoint, local_path
from saltgate.engine.config import EngineConfig
from saltgate.engine.errors import ModelError
from saltgate.engine.plans import locate


def download(configs: Sequence[EngineConfig]) -> list[Checkpoint]:
    """The models with their weights. Raises `ModelError` before any are fetched, unless all fit together.

    Where none is to be fetched, the check is left to the engines.
    """
    from_hub = (one.model for one in configs if not local_path(one.model).is_dir())
    if not all(locate(one, weights=False).has_weights for one in from_hub):
        _check_fit(configs)
    return [locate(one.model) for one in configs]


def _check_fit(configs: Sequence[EngineConfig]) -> None:
    """In another process, since it takes torch to know the device."""
    command = [sys.executable, "-P", "-m", "saltgate.engine.fit"]
    ended = subprocess.run(command, input=msgspec.json.encode(configs), stdout=subprocess.PIPE, check=False)
    if ended.returncode:
        raise ModelError(f"the check that the models fit ended with status {ended.returncode}")
    if refusal := msgspec.json.decode(ended.stdout, type=str | None):
        raise ModelError(refusal)
