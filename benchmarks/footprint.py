"""How soon a later start is ready, and the memory of all the server's processes. Exits 1 above a target."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import click
import psutil

from benchmarks import servers
from benchmarks.workloads import WORKLOADS
from saltgate.engine.config import EngineConfig
from saltgate.engine.loading.source import ModelSource
from saltgate.gateway.config import DEFAULT_MODEL

MOST_TORCH_IMPORTS = 2
LATER_STARTS = 5
MOST_OTHER_BYTES = 600e6
POOL_TOKENS = 4096  # few enough for the chat workload to fill


def resident_bytes(processes: list[psutil.Process]) -> int:
    """A library that several have loaded is in memory once, though it is in the RSS of each."""
    own, files = 0, Counter[str]()
    for process in processes:
        maps = process.memory_maps()
        own += sum(one.anonymous for one in maps)
        files |= Counter({one.path: one.rss - one.anonymous for one in maps})
    return own + files.total()


def seconds_to_import_torch() -> float:
    began = time.monotonic()
    subprocess.run([sys.executable, "-c", "import torch"], check=True)
    return time.monotonic() - began


def seconds_to_start(scratch: Path, *options: str) -> float:
    began = time.monotonic()
    with servers.saltgate(scratch, *options):
        return time.monotonic() - began


@click.command(help=__doc__)
@click.option("--model", default=DEFAULT_MODEL, show_default=True, help="A hub id.")
def main(model: str) -> None:
    source = ModelSource(EngineConfig(model=model, device="cpu"))
    options = "--model", model, "--device", "cpu", "--kv-cache-tokens", str(POOL_TOKENS)
    with tempfile.TemporaryDirectory() as scratch:
        first = seconds_to_start(Path(scratch), *options)
        turns = [
            (seconds_to_import_torch(), seconds_to_start(Path(scratch), *options))
            for _ in range(LATER_STARTS)
        ]
        with servers.saltgate(Path(scratch), *options) as server:
            endpoint = server.new_tenant()[1]
            for seed, name in enumerate(("decode", "prefill", "chat")):
                WORKLOADS[name].run(endpoint, model, seed)
            processes = [server.process, *server.process.children(recursive=True)]
            resident, each = resident_bytes(processes), [one.memory_info().rss for one in processes]
    importing, later = map(statistics.median, zip(*turns, strict=True))
    config, ratio = source.plan, later / importing
    weights = config.weight_bytes("int8", float_bytes=2)
    pool = config.page_bytes(POOL_TOKENS, source.placement.kv_formats)["full"]
    print(f"Ready after {first:.2f} s at first, and then {later:.2f} s")
    print(f"That is {ratio:.2f} times the {importing:.2f} s of `import torch` (target {MOST_TORCH_IMPORTS})")
    print(f"Resident: {resident / 1e6:,.0f} MB. Each process's RSS:", *(f"{one / 1e6:,.0f}" for one in each))
    print(f"Weights, with the embedding table: {weights / 1e6:,.0f} MB. KV pool: {pool / 1e6:,.0f} MB")
    print(f"All else: {(resident - weights - pool) / 1e6:,.0f} MB (target {MOST_OTHER_BYTES / 1e6:.0f})")
    raise SystemExit(ratio > MOST_TORCH_IMPORTS or resident - weights - pool > MOST_OTHER_BYTES)


if __name__ == "__main__":
    main()
