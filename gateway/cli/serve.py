from pathlib import Path
from typing import Any, get_args

import click

from engine.config import Device, DType, EngineConfig, KernelChoice, Quantization
from gateway.cli.settings import given_admin_key, resolve_database_url, setting, store_settings
from gateway.server.address import Address

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

_DEFAULTS = EngineConfig(model=DEFAULT_MODEL)
_COUNT = click.IntRange(min=1)


@click.command()
@setting("--model", multiple=True, default=[DEFAULT_MODEL], help="A hub id or a folder. Repeatable.")
@setting(
    "--served-model-name",
    multiple=True,
    help="The name that tenants use, one for each model.",
    show_default="as given in --model",
)
@setting("--host", default="127.0.0.1", help="The address to listen on.")
@setting("--port", type=click.IntRange(0, 65535), default=8000, help="0 picks a free one.")
@setting(
    "--drain-seconds",
    type=click.IntRange(0, 86_400),
    default=30,
    help="How long running requests may take after SIGTERM or Ctrl-C.",
)
@store_settings
@setting(
    "--device",
    type=click.Choice(get_args(Device)),
    default=_DEFAULTS.device,
    help="auto takes a GPU if there is one.",
)
@setting(
    "--quantization",
    type=click.Choice(get_args(Quantization)),
    help="Of the weights.",
    show_default="int8 on a CPU, none on a GPU",
)
@setting(
    "--dtype",
    type=click.Choice(get_args(DType)),
    default=_DEFAULTS.dtype,
    help="Of the KV cache, and of weights that are not quantized.",
)
@setting(
    "--kernels",
    type=click.Choice(get_args(KernelChoice)),
    default=_DEFAULTS.kernels,
    help="auto takes the fastest that can run.",
)
@setting("--threads", type=_COUNT, help="For each engine.", show_default="the usable cores")
@setting("--kv-cache-tokens", type=_COUNT, help="The size of the KV cache.", show_default="from free memory")
@setting(
    "--gpu-memory-utilization",
    type=click.FloatRange(0, 1, min_open=True),
    default=_DEFAULTS.gpu_memory_utilization,
    help="The share of a GPU's memory for weights and cache.",
)
@setting("--block-size", type=_COUNT, default=_DEFAULTS.block_size, help="Tokens in a cache block.")
@setting(
    "--max-model-len",
    type=_COUNT,
    help="Prompt and reply together.",
    show_default="the model's, if the cache holds it",
)
@setting("--max-num-seqs", type=_COUNT, default=_DEFAULTS.max_num_seqs, help="Sequences that run at once.")
@setting(
    "--max-num-batched-tokens",
    type=_COUNT,
    help="Tokens in one step.",
    show_default="256 on a CPU, 4096 on a GPU",
)
def serve(
    model: tuple[str, ...],
    served_model_name: tuple[str, ...],
    host: str,
    port: int,
    drain_seconds: int,
    data_dir: Path,
    database_url: str | None,
    **engine_settings: Any,
) -> None:
    """Migrate the database, then start the engines and the gateway.

    SALTGATE_ADMIN_KEY sets the admin key. Without it, one is made at first start and shown once.
    """
    names = served_model_name or model
    if len(names) != len(model):
        raise click.UsageError("give --served-model-name once for each --model, or not at all")
    if len(set(names)) != len(names):
        raise click.UsageError("two models have the same name; tell them apart with --served-model-name")
    engines = {
        name: EngineConfig(model=source, memory_share=1 / len(model), **engine_settings)
        for name, source in zip(names, model, strict=True)
    }
    try:
        address = Address.find_free(host, port)
    except (OSError, UnicodeError) as error:
        raise click.ClickException(f"cannot listen on {host} port {port}: {error}") from error

    from gateway.server import serve as server  # the other commands start faster without the web framework

    server.serve(
        address, resolve_database_url(database_url, data_dir), engines, given_admin_key(), drain_seconds
    )
