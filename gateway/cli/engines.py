"""The settings that say how an engine runs."""

from typing import get_args

import click

from engine.config import CacheDType, Device, DType, EngineConfig, KernelChoice, Quantization, Speculative
from gateway.cli.settings import setting, together
from gateway.config import DEFAULT_MODEL

DEFAULTS = EngineConfig(model=DEFAULT_MODEL)

_CACHE_DTYPE = click.Choice(get_args(CacheDType))
_COUNT = click.IntRange(min=1)

engine_settings = together(
    setting(
        "--device",
        type=click.Choice(get_args(Device)),
        default=DEFAULTS.device,
        help="auto takes a GPU if there is one.",
    ),
    setting(
        "--quantization",
        type=click.Choice(get_args(Quantization)),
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
        type=click.Choice(get_args(DType)),
        default=DEFAULTS.dtype,
        help="Of the weights and the KV cache, where they are not quantized.",
    ),
    setting(
        "--kv-cache-dtype", type=_CACHE_DTYPE, default=DEFAULTS.kv_cache_dtype, help="auto is as --dtype."
    ),
    setting(
        "--key-cache-dtype", type=_CACHE_DTYPE, help="For keys alone.", show_default="as --kv-cache-dtype"
    ),
    setting(
        "--value-cache-dtype", type=_CACHE_DTYPE, help="For values alone.", show_default="as --kv-cache-dtype"
    ),
    setting(
        "--kernels",
        type=click.Choice(get_args(KernelChoice)),
        default=DEFAULTS.kernels,
        help="auto takes the fastest that can run.",
    ),
    setting("--threads", type=_COUNT, help="For each engine.", show_default="the usable cores"),
    setting(
        "--tensor-parallel-size",
        type=_COUNT,
        default=DEFAULTS.tensor_parallel_size,
        help="GPUs, or processes on a CPU, that each model is split among.",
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
        type=click.Choice(get_args(Speculative)),
        help="Where guesses at the next tokens come from.",
        show_default="draft with --draft-model; else suffix on the C++ kernels, and off elsewhere",
    ),
    setting("--draft-model", help="A small model with the same tokenizer.", show_default="none"),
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
