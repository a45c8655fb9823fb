from contextlib import suppress

from saltgate.gateway.models.registry import ModelRegistry
from saltgate.gateway.telemetry import metrics


class ModelReadiness:
    """Whether a worker can serve any model. One that is down must not stop the others.

    A worker without models is ready, or the operator could not reach it to add one.
    """

    def __init__(self, models: ModelRegistry) -> None:
        self._models = models
        self._published: set[str] = set()

    @property
    def can_serve(self) -> bool:
        models = self._models.served.values()
        if any(one.engine and one.engine.backend.is_starting for one in models):
            return False
        return any(one.is_ready for one in models) or not any(one.members for one in models)

    def publish(self) -> None:
        """A series cannot be removed from the workers' shared files, so a model that is gone is left at 1."""
        served = self._models.served
        for name in self._published | served.keys():
            with suppress(OSError):  # no room for a new series
                metrics.model_ready.labels(name).set(name not in served or served[name].is_ready)
        self._published = set(served)
        for name, model in served.items():
            if model.engine and (engine := model.engine.backend.retention):
                metrics.note_offloaded_reads(name, "", engine.occupancy.offloaded_bytes_read)
