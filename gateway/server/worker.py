"""An HTTP worker process. It never imports torch."""

import multiprocessing
import os
import signal
import threading
from dataclasses import dataclass
from pathlib import Path

from litestar import Litestar

from billing.store.database import Database
from engine.checkpoint import Checkpoint
from engine.messages import ModelInfo
from engine.text.tokenizer import Tokenizer
from gateway.app import create_app
from gateway.backends.embedded import EmbeddedBackend
from gateway.logs import configure_logging
from gateway.server.stopping import WorkerDrain
from gateway.services import Services


@dataclass(frozen=True)
class RunningModel:
    folder: Path
    socket_path: Path
    info: ModelInfo


def load_app(
    database_url: str, models: dict[str, RunningModel], fixed_admin_hash: bytes | None, drain_seconds: int
) -> Litestar:
    configure_logging()
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # requests are spread over threads already
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    backends = {
        name: EmbeddedBackend(model.socket_path, Tokenizer(Checkpoint(model.folder)), model.info)
        for name, model in models.items()
    }
    services = Services(Database(database_url), backends, fixed_admin_hash)
    app = create_app(services)
    app.on_startup.append(WorkerDrain(services, drain_seconds).take_over_signals)
    return app


def _stop_with_parent() -> None:
    """A worker whose supervisor was killed must not go on holding the port."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
