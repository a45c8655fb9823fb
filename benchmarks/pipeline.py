"""Two stages of one thread beside one stage of one thread, through the gateway. Exits 1 below the target."""

import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import get_args

import click
import psutil

from benchmarks.servers import Saltgate, saltgate
from benchmarks.workloads import KV_TOKENS, WARM_UP, WORKLOADS, Workload
from saltgate.engine.config import Quantization
from saltgate.gateway.config import DEFAULT_MODEL

TARGET = 1.5  # for chat

# Each has 16 streams. Stages share the arithmetic, but every micro-batch reads all the weights again.
_WORKLOADS = {
    "chat": WORKLOADS["chat"],
    "longer prompts": Workload("output", range(384, 385), range(32, 33), requests=16, concurrency=16),
    "no prompts": Workload("output", range(4, 5), range(64, 65), requests=16, concurrency=16),
}


def _stages_of(server: Saltgate) -> list[psutil.Process]:
    [engine] = server.children("saltgate.engine.process")
    return [*engine.children(), engine]


def _cpu_seconds(server: Saltgate) -> list[float]:
    return [sum(one.cpu_times()[:2]) for one in _stages_of(server)]


@click.command(help=__doc__)
@click.option("--model", default=DEFAULT_MODEL, show_default=True, help="A hub id.")
@click.option("--rounds", type=click.IntRange(1, 50), default=2, show_default=True)
@click.option("--quantization", type=click.Choice(get_args(Quantization)), default="int8", show_default=True)
def main(model: str, rounds: int, quantization: str) -> None:
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        shared = ["--model", model, "--device", "cpu", "--speculative", "off", "--quantization", quantization]
        shared += ["--kv-cache-tokens", str(KV_TOKENS), "--weights-dir", str(scratch / "weights")]
        servers = {}
        for stages in (1, 2):
            (folder := scratch / str(stages)).mkdir()
            own = "--pipeline-parallel-size", str(stages), "--threads", str(stages)
            server = stack.enter_context(saltgate(folder, *shared, *own))
            servers[stages] = server, server.new_tenant()[1]
            WARM_UP.run(servers[stages][1], model, seed=0)
        ratios = {}
        for number, (name, workload) in enumerate(_WORKLOADS.items()):
            speeds: dict[int, list[float]] = {stages: [] for stages in servers}
            for seed in range(1 + number * rounds, 1 + (number + 1) * rounds):
                for stages, (server, endpoint) in servers.items():
                    before = _cpu_seconds(server)
                    speeds[stages].append(speed := workload.run(endpoint, model, seed))
                    spent = (
                        f"{now - then:.1f}" for now, then in zip(_cpu_seconds(server), before, strict=True)
                    )
                    print(f"{name}, --pipeline-parallel-size {stages}: {speed:.1f} tokens/s", end="")
                    print(f", in {' + '.join(spent)} s of CPU", flush=True)
            ratios[name] = statistics.median(speeds[2]) / statistics.median(speeds[1])
    is_met = ratios["chat"] >= TARGET
    for name, ratio in ratios.items():
        verdict = f"target {TARGET}{', missed' * (not is_met)}" if name == "chat" else "no target"
        print(f"{name}, two stages over one: {ratio:.2f} ({verdict})")
    raise SystemExit(not is_met)


if __name__ == "__main__":
    main()
