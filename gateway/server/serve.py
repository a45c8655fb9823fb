"""The supervising process of `saltgate serve`: it starts the models and the HTTP workers, side by side."""

import asyncio
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click
from granian.constants import Interfaces, RuntimeModes, SSLProtocols
from granian.http import HTTP1Settings, HTTP2Settings
from granian.log import LogLevels
from prometheus_client import start_http_server

from saltgate.billing.caching.repository import cache_epochs
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.installation import installation_id, is_demo, record_mail_setup, restore_id
from saltgate.billing.core.store.transaction import SYSTEM_ACTOR
from saltgate.billing.metering.spool import spool_folder
from saltgate.billing.models.repository import definitions
from saltgate.billing.operations.shadowed import shadowed_by_aliases
from saltgate.billing.prices.offers import ModelKind
from saltgate.engine.devices import machine
from saltgate.engine.plans import kind_of
from saltgate.engine.process.spawning import Child, discard
from saltgate.gateway.cache_folders import CacheFolders, cache_root
from saltgate.gateway.config import GatewayConfig
from saltgate.gateway.server.address import Address
from saltgate.gateway.server.announcements import (
    announce_aliases,
    announce_created,
    announce_secrets,
    announce_when_ready,
)
from saltgate.gateway.server.engine_manager import EngineManager
from saltgate.gateway.server.first_start import provision
from saltgate.gateway.server.handover import Handover
from saltgate.gateway.server.models import (
    EngineConfigs,
    FixedEngines,
    check_upstreams,
    without_needless_default,
)
from saltgate.gateway.server.stopping import SupervisingServer
from saltgate.gateway.server.worker_start import start_worker
from saltgate.gateway.store import migrate, run_job
from saltgate.gateway.telemetry import metrics
from saltgate.gateway.telemetry.logs import GRANIAN_LOGGING, configure_logging
from saltgate.gateway.telemetry.metrics import Scrape

if TYPE_CHECKING:
    from litestar import Litestar

# Metrics are files mapped into memory, and writing to one on a full disk would kill the worker.
_IN_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
_BACKLOG = 4096
_MOST_HEADER_BYTES = 32 * 1024
_HTTP2_BUFFER_BYTES = 64 * 1024  # Granian takes in so much of a connection's bodies before anyone has asked


def serve(
    address: Address, config: GatewayConfig, engine_configs: EngineConfigs, spares: list[Child]
) -> None:
    """Migrate, prepare each served model, and answer until a signal says to stop.

    `spares` has a process for each engine that runs on this host.
    """
    configure_logging(config.log_format)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # until Granian takes over, so that we clean up
    migrate(config.database_url)
    click.echo(f"Database: {Database(config.database_url)}")
    installation = run_job(config.database_url, installation_id)
    restored = run_job(config.database_url, restore_id)
    config = replace(config, restore_id=restored, listen_ip=address.ip, listen_port=address.port)
    config, engine_configs = without_needless_default(config, engine_configs)
    if not engine_configs:
        discard(spares)
    if (config.stripe or config.alerts or config.mail) and run_job(config.database_url, is_demo):
        message = "this is the demo's synthetic data; serve it without Stripe, --smtp-url and --alert-url"
        raise click.ClickException(message)
    _check_spool_folder(spool_folder(config.data_dir, installation))
    if config.redis_url:
        from saltgate.gateway.admission.redis import RedisStore  # its client is slow to import

        asyncio.run(RedisStore.check(config.redis_url, installation + config.restore_id))
    with ExitStack() as stack:
        # Only our user may enter this folder, and that is all the protection the sockets have.
        private = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="saltgate-", dir=_IN_MEMORY)))
        config = replace(config, engines_file=private / "engines.json")
        caches = CacheFolders(cache_root(config, installation))
        check_upstreams(config.models)
        fixed = FixedEngines.checked(config, engine_configs)
        pools = fixed.start_on_ray(stack, config, installation) if config.ray_address else {}
        handover = stack.enter_context(closing(Handover(private / "fixed-engines.json")))
        os.environ[metrics.FOLDER_VARIABLE] = str(private)  # for the workers, and for scrapes

        def finish_start() -> None:
            engines = {} if config.ray_address else fixed.start_here(stack, private, caches, spares)
            stack.enter_context(EngineManager(config, private, caches))
            read_epochs = partial(run_job, config.database_url, cache_epochs)
            threading.Thread(target=caches.keep_sweeping_others, args=[read_epochs], daemon=True).start()
            if config.metrics_port:
                stack.enter_context(_serving_metrics(address.ip, config.metrics_port))
            # After the models, so that a start which fails does not use up the one showing of the keys.
            _provision(address, config, {name: kind_of(plan) for name, plan in fixed.plans.items()})
            handover.give(engines)
            machine.give_back_freed_memory()

        folders = {} if config.ray_address else fixed.folders
        load = partial(start_worker, config, installation, pools, folders, handover.path)
        _run_http(address, config, load, finish_start)


def _provision(address: Address, config: GatewayConfig, kinds: Mapping[str, ModelKind]) -> None:
    """Makes what the installation lacks and tells the operator, also when the server is ready."""
    first_start = partial(
        provision, models=config.models, kinds=kinds, admin_key_given=bool(config.admin_key_hash)
    )
    mail_setup = partial(record_mail_setup, url=config.public_url, sends=bool(config.mail))
    run_job(config.database_url, mail_setup, SYSTEM_ACTOR)
    created = run_job(config.database_url, first_start, SYSTEM_ACTOR)
    aliases = {alias: name for name, one in config.models.items() for alias in one.aliases}
    announce_aliases(aliases, run_job(config.database_url, partial(shadowed_by_aliases, aliases=aliases)))
    announce_created(created)
    origin = config.public_url or address.url
    shown = announce_secrets(origin, created, config.data_dir.expanduser().resolve() / "first-start.txt")
    names = [*config.models, *run_job(config.database_url, definitions)]
    first = names[0] if names else "MODEL"
    announcer = partial(announce_when_ready, address, origin, first, kinds.get(first, "generation"), shown)
    threading.Thread(target=announcer, daemon=True).start()


def _check_spool_folder(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, ValueError) as error:
        message = f"cannot keep a spool in {folder}; choose another --data-dir: {error}"
        raise click.ClickException(message) from error


def _run_http(
    address: Address, config: GatewayConfig, load: partial["Litestar"], finish_start: Callable[[], None]
) -> None:
    # A forked worker would inherit our threads' locks, and the pipes that tell engines when we are gone.
    multiprocessing.set_start_method("spawn", force=True)
    with suppress(ValueError):  # a stream from an upstream takes two files, and the usual limit is 1,024
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    server = SupervisingServer(
        config.drain_seconds,
        finish_start,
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
        backpressure=config.max_connections,
        http1_settings=HTTP1Settings(
            header_read_timeout=1000 * config.client_timeout_seconds, max_buffer_size=_MOST_HEADER_BYTES
        ),
        http2_settings=HTTP2Settings(
            max_headers_size=_MOST_HEADER_BYTES,
            initial_connection_window_size=_HTTP2_BUFFER_BYTES,
            max_send_buffer_size=_HTTP2_BUFFER_BYTES,
        ),
        log_level=LogLevels.error,
        log_dictconfig=GRANIAN_LOGGING,
        respawn_failed_workers=True,
    )
    server.serve(target_loader=load, wrap_loader=False)


@contextmanager
def _serving_metrics(ip: str, port: int) -> Iterator[None]:
    """Answer on `--metrics-port` from the supervisor, so that a scrape waits for no worker."""
    try:
        server, _ = start_http_server(port, ip, Scrape(with_tenants=False))
    except OSError as error:
        message = f"cannot listen on {ip} port {port} for --metrics-port: {error}"
        raise click.ClickException(message) from error
    with server:
        try:
            yield
        finally:
            server.shutdown()
