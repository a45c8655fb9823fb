"""Checks every GPU kernel against the reference, then times the engine. Exits 1 if a check fails."""

import gc
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import get_args

import click
import torch

from benchmarks.gpu import speeds
from benchmarks.gpu.checks import Check, checks, family_checks
from benchmarks.gpu.models import SHAPES, Shape, random_engine
from saltgate.engine.config import CacheDType, Quantization
from saltgate.engine.formats.kv import QUANTIZED, name_of
from saltgate.engine.formats.sizes import head_bytes
from saltgate.engine.kernels.selection import select_kernels

_DECODES = [(1, 128), (1, 16_384), (16, 1024), (128, 1024)]  # streams, and the context of each
_PREFILL_TOKENS = 4096
_FORMATS = get_args(Quantization)


def _report(title: str, results: Iterable[Check]) -> bool:
    """Whether they all pass."""
    print(f"\n{title}, error against the reference:")
    is_right = True
    for check in results:
        is_right &= (passes := check.error <= check.limit)
        print(f"  {check.name:44}{check.error:8.4f}  {'ok' if passes else f'OVER {check.limit}'}")
    torch.cuda.empty_cache()
    return is_right


def _time(shape: Shape, quantization: str, kv_cache_dtype: str, bandwidth: float) -> None:
    with tempfile.TemporaryDirectory() as folder:
        core = random_engine(shape, Path(folder), quantization=quantization, kv_cache_dtype=kv_cache_dtype)
    print(core.info.description)
    heads = 2 * shape.num_hidden_layers * shape.num_key_value_heads
    token_bytes = heads * head_bytes(shape.head_size, name_of(QUANTIZED.get(kv_cache_dtype, torch.bfloat16)))
    for streams, context in _DECODES:
        greedy = speeds.decode_step_seconds(core, streams, context, temperature=0)
        drawn = speeds.decode_step_seconds(core, streams, context, temperature=0.8, top_p=0.9)
        share = (
            (speeds.weight_bytes(shape, quantization) + streams * context * token_bytes) / greedy / bandwidth
        )
        print(
            f"  decode, {streams:3} x {context:6,} tokens: {streams / greedy:8,.0f} a second, "
            f"{share:.0%} of the bandwidth; with top-p {streams / drawn:8,.0f}"
        )
    rate = _PREFILL_TOKENS / speeds.prefill_seconds(core, _PREFILL_TOKENS)
    free, total = torch.cuda.mem_get_info()
    print(f"  prefill of {_PREFILL_TOKENS:,} tokens: {rate:,.0f} a second")
    print(f"  memory in use: {1 - free / total:.1%}")


@click.command(help=__doc__)
@click.option("--shape", "shapes", type=click.Choice(list(SHAPES)), multiple=True, default=list(SHAPES))
@click.option("--quantization", "formats", type=click.Choice(_FORMATS), multiple=True, default=_FORMATS)
@click.option("--kv-cache-dtype", type=click.Choice(get_args(CacheDType)), default="auto")
def main(shapes: tuple[str, ...], formats: tuple[str, ...], kv_cache_dtype: str) -> None:
    if not torch.cuda.is_available():
        raise click.ClickException("torch finds no GPU")
    torch.manual_seed(0)
    device, bandwidth = torch.device("cuda"), speeds.memory_bandwidth()
    kernels = select_kernels("triton", device, threads=1)
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}: a copy moves {bandwidth / 1e9:,.0f} GB/s"
    )
    is_right = _report("Other families", family_checks(kernels, device))
    for name in shapes:
        is_right &= _report(name, checks(kernels, SHAPES[name], device))
        for quantization in formats:
            if quantization != "fp8" or kernels.has_fp8:
                _time(SHAPES[name], quantization, kv_cache_dtype, bandwidth)
                gc.collect()
                torch.cuda.empty_cache()
    raise SystemExit(not is_right)


if __name__ == "__main__":
    main()
