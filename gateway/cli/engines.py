"""The settings that say how engines run, here or on Ray."""

from dataclasses import asdict

import click

from saltgate.billing.pools.schemas import MOST_REPLICAS
from saltgate.engine.config import (
    CacheDType,
    Device,
    DType,
    EngineConfig,
    KernelChoice,
    Quantization,
    Speculative,
)
from saltgate.gateway.cli.settings import choice_of, setting, together
from saltgate.gateway.cluster.address import head_of
from saltgate.gateway.config import DEFAULT_MODEL, PoolConfig

DEFAULTS = EngineConfig(model=DEFAULT_MODEL)

_CACHE_DTYPE = choice_of(CacheDType)
_COUNT = click.IntRange(min=1)

# What a model computes with. `saltgate eval` takes only these.
compute_settings = together(
    setting(
        "--device",
        type=choice_of(Device),
        default=DEFAULTS.device,
        help="auto takes a GPU if there is one.",
    ),
    setting(
        "--quantization",
        type=choice_of(Quantization),
        help="Of the weights.",
        show_default="a quantized checkpoint's own; else int8 on a CPU, none on a GPU",
    ),
    setting(
        "--weights-dir",
        type=click.Path(file_okay=False),
        help="Keeps quantized weights for the next start.",
        show_default="weights in the data folder",
    ),
    setting(
        "--dtype",
        type=choice_of(DType),
        default=DEFAULTS.dtype,
        help="Of the weights and the KV cache, where they are not quantized.",
    ),
    setting(
        "--kv-cache-dtype",
        type=_CACHE_DTYPE,
        default=DEFAULTS.kv_cache_dtype,
        help="none is as --dtype. auto is int8 beside quantized weights on a CPU, and else none.",
    ),
    setting(
        "--key-cache-dtype", type=_CACHE_DTYPE, help="For keys alone.", show_default="as --kv-cache-dtype"
    ),
    setting(
        "--value-cache-dtype", type=_CACHE_DTYPE, help="For values alone.", show_default="as --kv-cache-dtype"
    ),
    setting(
        "--kernels",
        type=choice_of(KernelChoice),
        default=DEFAULTS.kernels,
        help="auto takes the fastest that can run.",
    ),
    setting("--threads", type=_COUNT, help="For each engine.", show_default="the usable cores"),
)
engine_settings = together(
    compute_settings,
    setting(
        "--tensor-parallel-size",
        type=_COUNT,
        default=DEFAULTS.tensor_parallel_size,
        help="GPUs, or processes on a CPU, that each model is split among.",
    ),
    setting(
        "--pipeline-parallel-size",
        type=_COUNT,
        default=DEFAULTS.pipeline_parallel_size,
        help="Stages that each model's layers are divided among. Each has --tensor-parallel-size ranks.",
    ),
    setting(
        "--pipeline-layer-partition",
        help="Each stage's number of layers, as 18,14.",
        show_default="even by work, counting the head",
    ),
    setting(
        "--kv-cache-tokens", type=_COUNT, help="The size of the KV cache.", show_default="from free memory"
    ),
    setting(
        "--gpu-memory-utilization",
        type=click.FloatRange(0, 1, min_open=True),
        default=DEFAULTS.gpu_memory_utilization,
        help="The share of a GPU's memory for weights and cache.",
    ),
    setting(
        "--cpu-offload-gb",
        type=click.FloatRange(min=0),
        default=DEFAULTS.cpu_offload_gb,
        help="GiB of each device's weights that are kept off it: in RAM for a GPU, on disk for a CPU.",
    ),
    setting("--block-size", type=_COUNT, default=DEFAULTS.block_size, help="Tokens in a cache block."),
    setting(
        "--max-model-len",
        type=_COUNT,
        help="Prompt and reply together.",
        show_default="the model's, if the cache holds it",
    ),
    setting("--max-num-seqs", type=_COUNT, default=DEFAULTS.max_num_seqs, help="Sequences that run at once."),
    setting(
        "--max-num-batched-tokens",
        type=_COUNT,
        help="Tokens in one step.",
        show_default="256 on a CPU, 4096 on a GPU",
    ),
    setting(
        "--speculative",
        type=choice_of(Speculative),
        help="Where guesses at the next tokens come from.",
        show_default="draft or eagle3 with --draft-model; else mtp or suffix on the C++ kernels, or off",
    ),
    setting(
        "--draft-model",
        help="A small model with the same tokenizer, or an EAGLE-3 head.",
        show_default="none",
    ),
    setting(
        "--first-token-target-ms",
        type=_COUNT,
        help="A request that would wait longer is refused.",
        show_default="none",
    ),
    setting(
        "--per-token-target-ms",
        type=_COUNT,
        help="Prompts are read in chunks that keep streams within it.",
        show_default="none",
    ),
)
pool_settings = together(
    setting(
        "--ray-address",
        help="Runs the engines on this Ray cluster: its head's HOST:PORT from a node, or ray://HOST:10001.",
        show_default="engines run here",
    ),
    setting(
        "--replicas",
        type=click.IntRange(1, MOST_REPLICAS),
        default=PoolConfig.replicas,
        help="Of each model, on Ray.",
    ),
    setting(
        "--prefill-replicas",
        type=click.IntRange(0, MOST_REPLICAS),
        default=PoolConfig.prefill_replicas,
        help="Further replicas that only read prompts, so that streams keep their pace.",
    ),
    setting(
        "--prefill-min-tokens",
        type=click.IntRange(1, 10**9),
        default=PoolConfig.prefill_min_tokens,
        help="A prompt with fewer to compute, and no lease, goes straight to the replica that replies.",
    ),
    setting(
        "--transfer-deadline-ms",
        type=click.IntRange(1, 600_000),
        default=PoolConfig.transfer_deadline_ms,
        help="Blocks that take longer to come from another replica are computed instead.",
    ),
)


def checked_pools(ray_address: str | None, pools: dict[str, PoolConfig]) -> dict[str, PoolConfig]:
    if ray_address:
        head_of(ray_address)
        return pools
    for pool in pools.values():
        if unused := asdict(pool).items() - asdict(PoolConfig()).items():
            flag = min(unused)[0].replace("_", "-")
            raise click.UsageError(f"--{flag} is for engines on Ray; add --ray-address")
    return {}
