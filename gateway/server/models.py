"""The served models: the supervisor prepares each once, and every worker then opens its own backend."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import click
from msgspec.structs import replace

from engine.checkpoint import Checkpoint
from engine.config import EngineConfig
from engine.messages import ModelInfo
from engine.models.families import locate_model, read_plan
from engine.process.supervisor import EngineSupervisor
from engine.text.tokenizer import Tokenizer
from gateway.backends.embedded import EmbeddedBackend
from gateway.backends.interface import Backend
from gateway.backends.upstream.backend import UpstreamBackend
from gateway.backends.upstream.config import UpstreamConfig
from gateway.server.cache_folders import CacheFolders

ModelConfig = EngineConfig | UpstreamConfig


@dataclass(frozen=True)
class RunningEngine:
    folder: Path
    socket_path: Path
    info: ModelInfo

    def open(self) -> Backend:
        return EmbeddedBackend(self.socket_path, Tokenizer(Checkpoint(self.folder)), self.info)


@dataclass(frozen=True)
class Upstream:
    name: str
    config: UpstreamConfig = field(repr=False)
    tokenizer_folder: Path | None

    def open(self) -> Backend:
        tokenizer = Tokenizer(Checkpoint(self.tokenizer_folder)) if self.tokenizer_folder else None
        return UpstreamBackend(self.name, self.config, tokenizer)


ServedModel = RunningEngine | Upstream


def located(configs: dict[str, ModelConfig]) -> dict[str, ModelConfig]:
    """Downloads and checks every model before any is loaded, and tells each what is still to come."""
    engines = {name: config for name, config in configs.items() if isinstance(config, EngineConfig)}
    to_come = 0
    for name, config in reversed(engines.items()):
        engines[name] = replace(config, weight_bytes_to_come=to_come)
        plan = read_plan(locate_model(config.model))
        is_wide = (plan.dtype if config.dtype == "auto" else config.dtype) in ("float", "float32")
        if config.device != "cuda":
            to_come += plan.weight_bytes(config.quantization or "int8", 4 if is_wide else 2)
    return configs | engines


def prepare(
    stack: ExitStack, name: str, config: ModelConfig, socket_path: Path, caches: CacheFolders
) -> ServedModel:
    """An engine runs until `stack` closes."""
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
