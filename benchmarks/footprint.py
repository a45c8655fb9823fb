"""How soon a second start is ready, and the memory of all the server's processes. Exits 1 above a target."""

import statistics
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

MOST_SECONDS = 10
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


@click.command(help=__doc__)
@click.option("--model", default=DEFAULT_MODEL, show_default=True, help="A hub id.")
def main(model: str) -> None:
    source, seconds = ModelSource(EngineConfig(model=model, device="cpu")), []
    options = "--model", model, "--device", "cpu", "--kv-cache-tokens", str(POOL_TOKENS)
    with tempfile.TemporaryDirectory() as scratch:
        for _ in range(4):
            began = time.monotonic()
            with servers.saltgate(Path(scratch), *options):
                seconds.append(time.monotonic() - began)
        with servers.saltgate(Path(scratch), *options) as server:
            endpoint = server.new_tenant()[1]
            for seed, name in enumerate(("decode", "prefill", "chat")):
                WORKLOADS[name].run(endpoint, model, seed)
            processes = [server.process, *server.process.children(recursive=True)]
            resident, each = resident_bytes(processes), [one.memory_info().rss for one in processes]
    later, config = statistics.median(seconds[1:]), source.plan
    weights = config.weight_bytes("int8", float_bytes=2)
    pool = config.page_bytes(POOL_TOKENS, source.placement.kv_formats)["full"]
    print(f"Ready after {seconds[0]:.1f} s at first, and then {later:.1f} s (target {MOST_SECONDS})")
    print(f"Resident: {resident / 1e6:,.0f} MB. Each process's RSS:", *(f"{one / 1e6:,.0f}" for one in each))
    print(f"Weights, with the embedding table: {weights / 1e6:,.0f} MB. KV pool: {pool / 1e6:,.0f} MB")
    print(f"All else: {(resident - weights - pool) / 1e6:,.0f} MB (target {MOST_OTHER_BYTES / 1e6:.0f})")
    raise SystemExit(later > MOST_SECONDS or resident - weights - pool > MOST_OTHER_BYTES)


if __name__ == "__main__":
    main()
