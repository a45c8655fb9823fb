"""An HTTP worker process. It never imports torch."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Mapping

from litestar import Litestar

from saltgate.engine.devices import machine
from saltgate.gateway.app import create_app
from saltgate.gateway.config import GatewayConfig
from saltgate.gateway.server.models import FixedEngine
from saltgate.gateway.server.stopping import WorkerDrain
from saltgate.gateway.services import Services
from saltgate.gateway.telemetry.logs import configure_logging


def load_app(config: GatewayConfig, installation_id: str, engines: Mapping[str, FixedEngine]) -> Litestar:
    configure_logging(config.log_format)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # requests are spread over threads already
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    services = Services(config, installation_id, {name: one.open() for name, one in engines.items()})
    app = create_app(services)
    app.on_startup.append(WorkerDrain(services).take_over_signals)
    gc.freeze()  # or each full collection would walk all that was imported
    gc.set_threshold(20_000)  # requests leave few cycles, and at the default of 700 the search takes a tenth
    sys.setswitchinterval(0.001)  # or a busy thread makes the event loop wait 5 ms after each system call
    machine.give_back_freed_memory()
    return app


def _stop_with_parent() -> None:
    """A worker whose supervisor was killed must not go on holding the port."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
