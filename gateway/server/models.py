"""The models in the server's settings: the supervisor prepares each once, and every worker then opens it."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from dataclasses import replace as with_fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

import click
from msgspec.structs import asdict, replace

from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.models.repository import all_models
from saltgate.billing.models.schemas import ModelDefinition
from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.config import EngineConfig
from saltgate.engine.devices.quantization import weight_formats
from saltgate.engine.errors import ModelError
from saltgate.engine.offloading.budget import GIB
from saltgate.engine.plans import Plan, config_for, kind_of, locate, plan_of, tokenizer_of
from saltgate.engine.process.downloads import download
from saltgate.engine.process.spawning import Child
from saltgate.engine.process.supervisor import EngineSupervisor
from saltgate.engine.weights.schemes import own_format, read_scheme
from saltgate.gateway.cache_folders import CacheFolders
from saltgate.gateway.config import DEFAULT_MODEL, GatewayConfig
from saltgate.gateway.models.engine_settings import check_leases_hold
from saltgate.gateway.models.engines import RunningEngine
from saltgate.gateway.store import run_job

if TYPE_CHECKING:
    from saltgate.gateway.cluster.start import RunningPool

EngineConfigs = dict[str, EngineConfig]


def without_needless_default(
    config: GatewayConfig, engines: EngineConfigs
) -> tuple[GatewayConfig, EngineConfigs]:
    """Leaves the default model out if the database has models, unless it was served at the last start."""
    if config.has_only_the_default:
        stored = run_job(config.database_url, all_models)
        was_served = DEFAULT_MODEL in stored and stored[DEFAULT_MODEL].fixed
        if any(one.definition for one in stored.values()) and not was_served:
            return with_fields(config, models={}, pools={}), {}
    return config, engines


def check_upstreams(models: Mapping[str, ModelDefinition]) -> None:
    for name, model in models.items():
        for upstream in model.upstreams:
            if upstream.tokenizer:  # so that a broken one is reported here, and not by each worker
                tokenizer_of(Checkpoint.locate(upstream.tokenizer, weights=False))
            click.echo(f"Serving {name} from {upstream.url}")


@dataclass(frozen=True)
class FixedEngines:
    """The engines in the server's settings, by their models' names. They run until a `stack` closes."""

    configs: EngineConfigs
    plans: dict[str, Plan]
    folders: dict[str, Path]

    @classmethod
    def checked(cls, config: GatewayConfig, configs: EngineConfigs) -> Self:
        """Download and check every engine's model, so that a bad one is found before any is loaded."""
        found = {name: locate(one.model, weights=False) for name, one in configs.items()}
        plans = {name: plan_of(one) for name, one in found.items()}
        configs = {name: _applied(name, one, plans[name], config) for name, one in configs.items()}
        if not config.ray_address:
            found = dict(zip(configs, download(list(configs.values())), strict=True))
            plans = {name: plan_of(one) for name, one in found.items()}  # a branch may have moved meanwhile
        run_job(config.database_url, partial(check_all_leases_hold, configs, plans))
        return cls(configs, plans, {name: one.folder for name, one in found.items()})

    def start_on_ray(
        self, stack: ExitStack, config: GatewayConfig, installation_id: str
    ) -> dict[str, "RunningPool"]:
        from saltgate.gateway.cluster.start import start_pools  # it imports much of what a worker needs

        return start_pools(
            stack, _without_needless_prefill(config, self.plans), installation_id, self.configs
        )

    def start_here(
        self, stack: ExitStack, private: Path, caches: CacheFolders, spares: list[Child]
    ) -> dict[str, RunningEngine]:
        """Each takes one of the `spares`. Their sockets go in the `private` folder."""
        engines = {}
        for index, (name, one) in enumerate(
            with_weights_to_come(self.configs, self.plans, self.folders).items()
        ):
            click.echo(f"Loading {one.model}")
            located, socket_path = replace(one, model=str(self.folders[name])), private / f"{index}.sock"
            supervisor, folder = new_supervisor(stack, name, located, socket_path, caches, spares[index])
            engines[name] = RunningEngine(folder, str(socket_path), stack.enter_context(supervisor))
            click.echo(f"Serving {name} on {engines[name].info.description}")
        return engines


def _applied(name: str, engine: EngineConfig, plan: Plan, config: GatewayConfig) -> EngineConfig:
    """What the model runs with. The operator is told which of the shared settings it goes without."""
    try:
        applied = config_for(plan, engine, config.own_settings.get(name, ()))
    except ModelError as error:
        raise ModelError(f"model {name!r}: {error}") from error
    unused = [
        key for key, value in asdict(engine).items() if getattr(applied, key) != value and key != "tiers"
    ]
    if unused:
        click.echo(f"Note: {name} is for {kind_of(plan)}, so it runs without {', '.join(unused)}.", err=True)
    return applied


def _without_needless_prefill(config: GatewayConfig, plans: dict[str, Plan]) -> GatewayConfig:
    pools = {
        name: pool if kind_of(plans[name]) == "generation" else with_fields(pool, prefill_replicas=0)
        for name, pool in config.pools.items()
    }
    return with_fields(config, pools=pools)


async def check_all_leases_hold(configs: EngineConfigs, plans: dict[str, Plan], tx: Transaction) -> None:
    for name, plan in plans.items():
        await check_leases_hold(tx, name, configs[name], plan)


def with_weights_to_come(
    configs: EngineConfigs, plans: dict[str, Plan], folders: dict[str, Path]
) -> EngineConfigs:
    """Tell each engine on a CPU the size of the weights loaded after it, so that its cache leaves room."""
    result, to_come = dict(configs), 0
    for name, config in reversed(configs.items()):
        if config.device != "cuda":
            result[name] = replace(config, weight_bytes_to_come=to_come)
            is_wide = (plans[name].dtype if config.dtype == "auto" else config.dtype) in ("float", "float32")
            scheme = read_scheme(Checkpoint(folders[name]))
            quantization, published = weight_formats(
                config.quantization, own_format(scheme) if scheme else None, is_gpu=False
            )
            size = plans[name].weight_bytes(quantization, 4 if is_wide else 2, published)
            ranks = config.tensor_parallel_size * config.pipeline_parallel_size
            to_come += max(0, size - int(config.cpu_offload_gb * GIB * ranks))
    return result


def new_supervisor(
    stack: ExitStack,
    cache_name: str,
    config: EngineConfig,
    socket_path: Path,
    caches: CacheFolders,
    spare: Child | None = None,
) -> tuple[EngineSupervisor, str]:
    """A supervisor that is yet to be entered, and the model's folder. `stack` holds its cache's folder."""
    folder, tiers = str(locate(config.model).folder), config.tiers
    if tiers.disk_tokens != 0:
        tiers = replace(tiers, folder=str(caches.claim(stack, cache_name)))
    return EngineSupervisor(replace(config, model=folder, tiers=tiers), socket_path, spare=spare), folder
