import time
from collections.abc import Mapping
from contextlib import suppress

from saltgate.gateway.backends.interface import Backend
from saltgate.gateway.telemetry import metrics

_CONNECTING_SECONDS = 5


class ModelReadiness:
    """Whether a worker can serve any model. One that is down must not stop the others."""

    def __init__(self, backends: Mapping[str, Backend]) -> None:
        self._backends = backends
        # Engines have loaded before a worker starts, so it only waits to be connected to each.
        self._awaited = {name for name, backend in backends.items() if backend.retention}
        self._awaited_until = time.monotonic() + _CONNECTING_SECONDS

    @property
    def by_model(self) -> dict[str, bool]:
        return {name: backend.is_ready for name, backend in self._backends.items()}

    @property
    def can_serve(self) -> bool:
        ready = {name for name, is_ready in self.by_model.items() if is_ready}
        self._awaited -= ready
        return bool(ready) and (not self._awaited or time.monotonic() > self._awaited_until)

    def publish(self) -> None:
        for name, is_ready in self.by_model.items():
            with suppress(OSError):  # no room for a new series
                metrics.model_ready.labels(name).set(is_ready)
