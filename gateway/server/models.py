"""The served models: the supervisor prepares each once, and every worker then opens its own backend."""

import asyncio
import threading
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import click
from msgspec.structs import replace

from saltgate.billing.caching.repository import last_to_end
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.models.upstreams import UpstreamConfig
from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.config import EngineConfig
from saltgate.engine.messages import ModelInfo
from saltgate.engine.models.families import locate_model, read_plan
from saltgate.engine.models.plan import ModelPlan
from saltgate.engine.process.supervisor import EngineSupervisor
from saltgate.engine.text.tokenizer import Tokenizer
from saltgate.gateway.backends.engine import EngineBackend
from saltgate.gateway.backends.interface import Backend
from saltgate.gateway.backends.link import EngineLink
from saltgate.gateway.cache_folders import CacheFolders, cache_root
from saltgate.gateway.cluster.start import RunningPool, start_pools
from saltgate.gateway.config import GatewayConfig
from saltgate.gateway.store import run_job

ModelConfig = EngineConfig | UpstreamConfig


@dataclass(frozen=True)
class RunningEngine:
    folder: Path
    socket_path: Path
    info: ModelInfo

    def open(self) -> Backend:
        link = EngineLink(partial(asyncio.open_unix_connection, self.socket_path), self.info)
        return EngineBackend(link, Tokenizer(Checkpoint(self.folder)))


@dataclass(frozen=True)
class Upstream:
    name: str
    config: UpstreamConfig = field(repr=False)
    tokenizer_folder: Path | None

    def open(self) -> Backend:
        from saltgate.gateway.backends.upstream.backend import UpstreamBackend  # aiohttp takes memory

        tokenizer = Tokenizer(Checkpoint(self.tokenizer_folder)) if self.tokenizer_folder else None
        return UpstreamBackend(self.name, self.config, tokenizer)


ServedModel = RunningEngine | RunningPool | Upstream


def plans_of(configs: dict[str, ModelConfig], *, weights: bool = True) -> dict[str, ModelPlan]:
    """Download and check every engine's model, so that a bad one is found before any is loaded."""
    engines = _engines(configs)
    return {name: read_plan(locate_model(one.model, weights=weights)) for name, one in engines.items()}


def start_models(
    stack: ExitStack,
    config: GatewayConfig,
    installation_id: str,
    configs: dict[str, ModelConfig],
    private: Path,
) -> dict[str, ServedModel]:
    """Start the models, which run until `stack` closes. The engines' sockets go in the `private` folder."""
    plans = plans_of(configs, weights=not config.ray_address)
    run_job(config.database_url, partial(check_leases_hold, configs, plans))
    pools = start_pools(stack, config, installation_id, _engines(configs)) if config.ray_address else {}
    caches = CacheFolders(cache_root(config, installation_id))
    models = {
        name: pools.get(name) or prepare_model(stack, name, model, private / f"{index}.sock", caches)
        for index, (name, model) in enumerate(with_weights_to_come(configs, plans).items())
    }
    threading.Thread(target=caches.keep_sweeping_others, daemon=True).start()
    return models


def _engines(configs: dict[str, ModelConfig]) -> dict[str, EngineConfig]:
    return {name: config for name, config in configs.items() if isinstance(config, EngineConfig)}


async def check_leases_hold(
    configs: dict[str, ModelConfig], plans: dict[str, ModelPlan], tx: Transaction
) -> None:
    """Refuse a block size or a kind of cache with which tenants would lose leases that they paid for."""
    for name, config in configs.items():
        if not (isinstance(config, EngineConfig) and (lease := await last_to_end(tx, name))):
            continue
        prefix, until = lease[0], f"until {lease[1]:%Y-%m-%d %H:%M} UTC"
        if prefix.block_size != config.block_size:
            problem = f"with --block-size {prefix.block_size} {until}; keep that size until then"
        elif "state" in plans[name].cache_kinds and not prefix.snapshot_tokens:
            problem = f"{until}, which a model with running state cannot serve; give it another name"
        else:
            continue
        raise click.ClickException(
            f"{name} has cache leases {problem}, or end them with `saltgate cache purge`"
        )


def with_weights_to_come(
    configs: dict[str, ModelConfig], plans: dict[str, ModelPlan]
) -> dict[str, ModelConfig]:
    """Tell each engine on a CPU the size of the weights loaded after it, so that its cache leaves room."""
    result, to_come = dict(configs), 0
    for name, config in reversed(configs.items()):
        if isinstance(config, EngineConfig) and config.device != "cuda":
            result[name] = replace(config, weight_bytes_to_come=to_come)
            is_wide = (plans[name].dtype if config.dtype == "auto" else config.dtype) in ("float", "float32")
            to_come += plans[name].weight_bytes(config.quantization or "int8", 4 if is_wide else 2)
    return result


def prepare_model(
    stack: ExitStack, name: str, config: ModelConfig, socket_path: Path, caches: CacheFolders
) -> ServedModel:
    if isinstance(config, UpstreamConfig):
        folder = Checkpoint.locate(config.tokenizer, weights=False).folder if config.tokenizer else None
        upstream = Upstream(name, config, folder)
        upstream.open()  # so that a broken tokenizer is reported here, and not by each worker
        click.echo(f"Serving {name} from {config.url}")
        return upstream
    click.echo(f"Loading {config.model}")
    folder = locate_model(config.model).folder
    tiers = config.tiers
    if tiers.disk_tokens != 0:
        tiers = replace(tiers, folder=str(caches.claim(stack, name)))
    info = stack.enter_context(EngineSupervisor(replace(config, model=str(folder), tiers=tiers), socket_path))
    click.echo(f"Serving {name} on {info.description}")
    return RunningEngine(folder, socket_path, info)
