"""A gateway's start with `--ray-address`."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import click
import msgspec
from msgspec.structs import replace

from saltgate.billing.core.store.installation import pool_key
from saltgate.billing.core.store.transaction import SYSTEM_ACTOR, Transaction
from saltgate.billing.pools import repository
from saltgate.billing.pools.schemas import ConfiguredReplica, StoredPool
from saltgate.billing.pools.service import configure_pool
from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.config import EngineConfig
from saltgate.engine.messages import ModelInfo
from saltgate.engine.plans import tokenizer_of
from saltgate.gateway.backends.interface import Backend
from saltgate.gateway.backends.opening import backend_over
from saltgate.gateway.backends.pool.replica_pool import ReplicaPool
from saltgate.gateway.backends.routing.directory import open_directory
from saltgate.gateway.cache_folders import cache_root
from saltgate.gateway.cluster.address import check_reach
from saltgate.gateway.cluster.reconciler_process import ReconcilerConfig, ReconcilerProcess
from saltgate.gateway.cluster.settings import ReplicaSettings, differences
from saltgate.gateway.config import GatewayConfig
from saltgate.gateway.store import run_job

_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class RunningPool:
    name: str
    config: GatewayConfig = field(repr=False)
    installation_id: str
    folder: Path
    info: ModelInfo
    key: bytes = field(repr=False)

    def open(self) -> Backend:
        directory = open_directory(self.config.redis_url, self.installation_id, self.name)
        pool = ReplicaPool(self.name, self.config.pools[self.name], self.info, self.key, directory)
        return backend_over(pool, tokenizer_of(Checkpoint(self.folder)))


def start_pools(
    stack: ExitStack, config: GatewayConfig, installation_id: str, engines: Mapping[str, EngineConfig]
) -> dict[str, RunningPool]:
    """Returns once each model has had a replica ready. The reconciler runs until `stack` closes."""
    assert config.ray_address
    url, root = config.database_url, str(cache_root(config, installation_id))
    wanted = {name: ReplicaSettings(_for_nodes(one), root) for name, one in engines.items()}
    folders = {name: Checkpoint.locate(one.model, weights=False).folder for name, one in engines.items()}
    for folder in folders.values():
        tokenizer_of(Checkpoint(folder))  # here, so that each worker need not report a broken one
    known = run_job(url, repository.configured_replicas)
    try:
        check_reach(config.ray_address)
    except click.ClickException as error:
        if not all(any(one.info for one in _usable(known, *pool)) for pool in wanted.items()):
            raise
        click.echo(f"Warning: {error}. Going on with the replicas that were running", err=True)
    for model in sorted({one.model for one in known} - engines.keys()):
        click.echo(
            f"Warning: {model} is not served here, but has replicas; see `saltgate replicas`", err=True
        )
    keys = run_job(url, partial(_configure, config, wanted), SYSTEM_ACTOR)
    own = ReconcilerConfig(config.ray_address, url, installation_id, config.drain_seconds, config.log_format)
    reconciler = stack.enter_context(ReconcilerProcess(own))
    infos = {name: _await_info(url, name, settings, reconciler) for name, settings in wanted.items()}
    return {
        name: RunningPool(name, config, installation_id, folders[name], infos[name], key)
        for name, key in keys.items()
    }


async def _configure(
    config: GatewayConfig, wanted: Mapping[str, ReplicaSettings], tx: Transaction
) -> dict[str, bytes]:
    """Stores each pool's settings, and returns its key."""
    for name in wanted:
        settings, own = wanted[name].to_json(), config.pools[name]
        pool = StoredPool(name, settings, {"decode": own.replicas, "prefill": own.prefill_replicas})
        if (before := await configure_pool(tx, pool)) and (changed := differences(before.settings, settings)):
            click.echo(f"The replicas of {name} restart one at a time, for a change of {', '.join(changed)}")
    return {name: one.key_from(await pool_key(tx, name)) for name, one in wanted.items()}


def _for_nodes(config: EngineConfig) -> EngineConfig:
    """The config with absolute paths, since Ray's workers have another working directory."""
    models = {name: getattr(config, name) for name in ("model", "draft_model")}
    paths = {name: one for name, one in models.items() if one and Path(one).expanduser().is_dir()}
    paths |= {"weights_dir": config.weights_dir} if config.weights_dir else {}
    whole = {name: str(Path(one).expanduser().resolve()) for name, one in paths.items()}
    return replace(config, has_peers=True, **whole)


def _usable(
    replicas: list[ConfiguredReplica], model: str, settings: ReplicaSettings
) -> list[ConfiguredReplica]:
    staying = (one for one in replicas if one.model == model and one.state != "leaving")
    return [one for one in staying if ReplicaSettings.from_json(one.settings).terms == settings.terms]


def _await_info(
    database_url: str, model: str, settings: ReplicaSettings, reconciler: ReconcilerProcess
) -> ModelInfo:
    click.echo(f"Loading {model} on Ray")
    wants = {""}
    while not (info := run_job(database_url, partial(_first_info, model, settings, wants))):
        if reconciler.has_failed:
            raise click.ClickException("Ray cannot be used; the log above says why")
        time.sleep(_POLL_SECONDS)
    click.echo(f"Serving {model} from Ray, on {info.description}")
    return info


async def _first_info(
    model: str, settings: ReplicaSettings, wants: set[str], tx: Transaction
) -> ModelInfo | None:
    """The info of a replica that is or was ready, if any. Prints each new cause of a wait, once."""
    replicas = _usable(await repository.configured_replicas(tx, model), model, settings)
    decoders = [one for one in replicas if one.role == "decode"]
    for replica in sorted(decoders, key=lambda one: one.status.phase != "ready"):
        if replica.info:
            return msgspec.convert(replica.info, ModelInfo)
    [latest] = [one.settings for one in await repository.all_pools(tx) if one.id == model]
    awaited = decoders or replicas  # restarts may begin with a prefill replica, and stop if that fails
    # One that lacks room would wait for ever behind one that has failed.
    tried = [one for one in awaited if not (one.status.phase == "waiting" and one.status.detail)]
    if tried and all(one.status.phase == "failed" and one.settings == latest for one in tried):
        raise click.ClickException(f"no replica of {model} can start: {tried[0].status.detail}")
    for want in {one.status.detail for one in replicas if one.status.phase == "waiting"} - wants:
        click.echo(f"Waiting {want}")
        wants.add(want)
    return None
