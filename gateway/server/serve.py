import asyncio
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click
from granian.constants import Interfaces, RuntimeModes, SSLProtocols
from granian.log import LogLevels

from billing.aliases.leftovers import leftovers
from billing.metering.spool import spool_folder
from billing.store.database import Database
from billing.store.installation import installation_id, is_demo, restore_id
from billing.store.transaction import SYSTEM_ACTOR
from engine import machine
from gateway.admission.redis import RedisStore
from gateway.config import GatewayConfig
from gateway.server.address import Address
from gateway.server.announcements import announce_aliases, announce_created, announce_when_ready
from gateway.server.first_start import provision
from gateway.server.models import ModelConfig, ServedModel, start_models
from gateway.server.stopping import SupervisingServer
from gateway.store import migrate, run_job
from gateway.telemetry import metrics
from gateway.telemetry.logs import GRANIAN_LOGGING, configure_logging

if TYPE_CHECKING:
    from litestar import Litestar

# Metrics are files mapped into memory, and writing to one on a full disk would kill the worker.
_IN_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
_BACKLOG = 4096


def serve(address: Address, config: GatewayConfig, model_configs: dict[str, ModelConfig]) -> None:
    """Migrate, prepare each served model, and answer until a signal says to stop."""
    configure_logging(config.log_format)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # until Granian takes over, so that we clean up
    migrate(config.database_url)
    click.echo(f"Database: {Database(config.database_url)}")
    installation = run_job(config.database_url, installation_id, None)
    config = replace(config, restore_id=run_job(config.database_url, restore_id, None))
    if (config.stripe or config.alerts) and run_job(config.database_url, is_demo, None):
        raise click.ClickException(
            "this is the demo's synthetic data; serve it without Stripe and --alert-url"
        )
    _check_spool_folder(spool_folder(config.data_dir, installation))
    if config.redis_url:
        asyncio.run(RedisStore.check(config.redis_url, installation + config.restore_id))
    with ExitStack() as stack:
        # Only our user may enter this folder, and that is all the protection the sockets have.
        private = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="saltgate-", dir=_IN_MEMORY)))
        models = start_models(stack, config, installation, model_configs, private)
        # After the models, so that a start which fails does not use up the one showing of the keys.
        first_start = partial(
            provision, models=models, aliases=config.aliases, admin_key_given=bool(config.admin_key_hash)
        )
        created = run_job(config.database_url, first_start, SYSTEM_ACTOR)
        announce_aliases(
            config.aliases, run_job(config.database_url, partial(leftovers, aliases=config.aliases), None)
        )
        announce_created(created)
        announcer = partial(announce_when_ready, address, next(iter(models)), created)
        threading.Thread(target=announcer, daemon=True).start()
        machine.give_back_freed_memory()
        os.environ[metrics.FOLDER_VARIABLE] = str(private)  # for the workers
        _run_http(address, config, partial(_load_app, config, installation, models))


def _check_spool_folder(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, ValueError) as error:
        raise click.ClickException(
            f"cannot keep a spool in {folder}; choose another --data-dir: {error}"
        ) from error


def _load_app(config: GatewayConfig, installation: str, models: dict[str, ServedModel]) -> "Litestar":
    from gateway.server.worker import load_app  # only in a worker: the supervisor is smaller without the app

    return load_app(config, installation, models)


def _run_http(address: Address, config: GatewayConfig, load: partial["Litestar"]) -> None:
    # A forked worker would inherit our threads' locks, and the pipes that tell engines when we are gone.
    multiprocessing.set_start_method("spawn", force=True)
    with suppress(ValueError):  # a stream from an upstream takes two files, and the usual limit is 1,024
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    server = SupervisingServer(
        config.drain_seconds,
        address=address.ip,
        port=address.port,
        ssl_cert=address.tls and address.tls.certificate,
        ssl_key=address.tls and address.tls.key,
        ssl_protocol_min=SSLProtocols.tls12,
        interface=Interfaces.ASGI,
        workers=config.workers,
        websockets=False,
        runtime_mode=RuntimeModes.st,
        backlog=_BACKLOG,
        backpressure=config.max_requests + _BACKLOG,  # connections; some are idle, and some get a quick 503
        log_level=LogLevels.error,
        log_dictconfig=GRANIAN_LOGGING,
        respawn_failed_workers=True,
    )
    server.serve(target_loader=load, wrap_loader=False)
