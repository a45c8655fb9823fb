import multiprocessing
import signal
import sys
import tempfile
import threading
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import click
import msgspec
from granian.constants import Interfaces
from granian.log import LogLevels
from litestar import Litestar

from billing.accounts.credentials import hash_secret
from billing.store.database import Database
from engine.checkpoint import Checkpoint
from engine.config import EngineConfig
from engine.process.supervisor import EngineSupervisor
from gateway.logs import configure_logging
from gateway.server.address import Address
from gateway.server.announcements import announce_created, announce_when_ready
from gateway.server.first_start import provision
from gateway.server.stopping import SupervisingServer
from gateway.server.worker import RunningModel, load_app
from gateway.store import migrate, run_job


def serve(
    address: Address,
    database_url: str,
    engines: dict[str, EngineConfig],
    admin_key: str | None,
    drain_seconds: int,
) -> None:
    """Migrate, start an engine for each served name, and answer until a signal says to stop."""
    configure_logging()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # until Granian takes over, so that we clean up
    migrate(database_url)
    click.echo(f"Database: {Database(database_url)}")
    with ExitStack() as stack:
        # Only our user may enter this folder, and that is all the protection the sockets have.
        sockets = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="saltgate-")))
        models = {
            name: _start_engine(stack, name, config, sockets / f"{index}.sock")
            for index, (name, config) in enumerate(engines.items())
        }
        # After the models, so that a start which fails does not use up the one showing of the keys.
        created = run_job(database_url, partial(provision, models=models, admin_key_given=bool(admin_key)))
        announce_created(created)
        announcer = partial(announce_when_ready, address, next(iter(models)), created.demo_key)
        threading.Thread(target=announcer, daemon=True).start()
        admin_hash = hash_secret(admin_key) if admin_key else None
        _run_http(address, partial(load_app, database_url, models, admin_hash, drain_seconds), drain_seconds)


def _start_engine(stack: ExitStack, name: str, config: EngineConfig, socket_path: Path) -> RunningModel:
    click.echo(f"Loading {config.model}")
    folder = Checkpoint.locate(config.model).folder
    info = stack.enter_context(
        EngineSupervisor(msgspec.structs.replace(config, model=str(folder)), socket_path)
    )
    click.echo(f"Serving {name} on {info.description}")
    return RunningModel(folder, socket_path, info)


def _run_http(address: Address, load: partial[Litestar], drain_seconds: int) -> None:
    # A forked worker would inherit our threads' locks, and the pipes that tell engines when we are gone.
    multiprocessing.set_start_method("spawn", force=True)
    server = SupervisingServer(
        drain_seconds,
        address=address.ip,
        port=address.port,
        interface=Interfaces.ASGI,
        websockets=False,
        log_level=LogLevels.warning,
        respawn_failed_workers=True,
    )
    server.serve(target_loader=load, wrap_loader=False)
