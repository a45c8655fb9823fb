"""An HTTP worker process. It never imports torch."""

import gc
import multiprocessing
import os
import signal
import threading

from litestar import Litestar

from engine import machine
from gateway.app import create_app
from gateway.config import GatewayConfig
from gateway.server.models import ServedModel
from gateway.server.stopping import WorkerDrain
from gateway.services import Services
from gateway.telemetry.logs import configure_logging


def load_app(config: GatewayConfig, installation_id: str, models: dict[str, ServedModel]) -> Litestar:
    configure_logging(config.log_format)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # requests are spread over threads already
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    services = Services(config, installation_id, {name: model.open() for name, model in models.items()})
    app = create_app(services)
    app.on_startup.append(WorkerDrain(services).take_over_signals)
    gc.freeze()  # or each full collection would walk all that was imported
    gc.set_threshold(20_000)  # requests leave few cycles, and at the default of 700 the search takes a tenth
    machine.give_back_freed_memory()
    return app


def _stop_with_parent() -> None:
    """A worker whose supervisor was killed must not go on holding the port."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
