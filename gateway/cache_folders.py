"""Each engine's folder in the cache's tier on disk."""

import fcntl
import hashlib
import os
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

import click

from saltgate.billing.core.errors import StoreError
from saltgate.engine.cache.files import delete_expired, delete_purged, make_private_folder
from saltgate.engine.cache.tiers import wall_clock_ms
from saltgate.gateway.config import GatewayConfig

_SWEEP_SECONDS = 60
_MARGIN_MS = 60_000  # a folder may be another server's, whose engine knows better


def cache_root(config: GatewayConfig, installation_id: str) -> Path:
    return (config.cache_dir or config.data_dir / "cache").expanduser().resolve() / installation_id


class CacheFolders:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._claimed: set[Path] = set()

    def claim(self, stack: ExitStack, name: str) -> Path:
        """A model's folder, locked until `stack` closes. A second server with that model gets another."""
        slots = count()
        while True:
            folder = self._root / f"{hashlib.sha256(name.encode()).hexdigest()[:16]}-{next(slots)}"
            try:
                make_private_folder(folder)
                stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            except (OSError, ValueError) as error:
                message = f"cannot keep a cache in {self._root}; choose another --cache-dir: {error}"
                raise click.ClickException(message) from error
            self._claimed.add(folder)
            stack.callback(self._claimed.discard, folder)
            return folder

    def keep_sweeping_others(self, read_epochs: Callable[[], Mapping[str, int]]) -> None:
        while True:
            self.sweep_others(read_epochs)
            time.sleep(_SWEEP_SECONDS)

    def sweep_others(self, read_epochs: Callable[[], Mapping[str, int]]) -> None:
        """Deletes expired and purged blocks in the folders of models that are not being served.

        `read_epochs` gives the cache epoch of each tenant that was ever purged.
        """
        if not (others := set(self._root.glob("*-*")) - self._claimed.copy()):
            return
        for folder in others:
            delete_expired(folder, wall_clock_ms() - _MARGIN_MS)
        with suppress(StoreError):  # the workers report an outage
            epochs = read_epochs()
            for folder in others:
                delete_purged(folder, epochs)
