"""An HTTP worker process. It never imports torch."""

import gc
import os
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from litestar import Litestar

from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.devices import machine
from saltgate.engine.plans import tokenizer_of
from saltgate.gateway.app import create_app
from saltgate.gateway.config import GatewayConfig
from saltgate.gateway.models.sources import open_engine
from saltgate.gateway.server.handover import wait_for_engines
from saltgate.gateway.server.stopping import WorkerDrain
from saltgate.gateway.services import Services
from saltgate.gateway.telemetry.logs import configure_logging

if TYPE_CHECKING:
    from saltgate.gateway.cluster.start import RunningPool


def load_app(
    config: GatewayConfig,
    installation_id: str,
    pools: Mapping[str, "RunningPool"],
    folders: Mapping[str, Path],
    handover: Path,
) -> Litestar:
    """Builds the app while the engines load, and returns it once they have.

    `folders` are those of the models whose engines come through the `handover`, by their names.
    """
    configure_logging(config.log_format)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # requests are spread over threads already
    backends = {name: one.open() for name, one in pools.items()}
    # The error of a broken tokenizer stays in its future, and the engine reports it.
    with ThreadPoolExecutor(1) as beside:
        tokenizers = {
            name: beside.submit(tokenizer_of, Checkpoint(folder)) for name, folder in folders.items()
        }
        app = create_app(services := Services(config, installation_id, backends))
    app.on_startup.append(WorkerDrain(services).take_over_signals)
    machine.give_back_freed_memory()
    for name, engine in wait_for_engines(handover).items():
        backends[name] = open_engine(engine, tokenizers[name].result())
    gc.set_threshold(20_000)  # requests leave few cycles, and at the default of 700 the search takes a tenth
    sys.setswitchinterval(0.001)  # or a busy thread makes the event loop wait 5 ms after each system call
    return app
