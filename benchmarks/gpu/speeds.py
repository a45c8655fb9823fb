"""Times the engine's workloads against the device's limits, and profiles the one furthest from them."""

import statistics
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import torch
from torch.profiler import profile

from benchmarks.gpu.client import Client
from benchmarks.gpu.limits import decode_bytes, measure_limits, prefill_operations
from benchmarks.gpu.models import Model
from benchmarks.gpu.results import OURS, Check, Result, Speed
from benchmarks.gpu.workloads import ROUNDS, Workload
from saltgate.engine.sampling_params import SamplingParams

_PROFILED_STEPS = 4


class _Round(NamedTuple):
    seconds: float
    decoded: int


def time_engine(
    model: Model, device: str, workloads: list[Workload], matrix_side: int, output: Path
) -> Iterator[Result]:
    limits = measure_limits(device, matrix_side)
    torch.cuda.empty_cache()
    yield str(limits)
    began, client = time.perf_counter(), Client(model, device=device)
    yield f"ready in {time.perf_counter() - began:.0f} s: {client.core.info.description}"
    shares, waits = [], []
    for workload in workloads:
        with _streams(client, workload) as streams, _noting_waits(device) as noted:
            before = sum(workload.contexts) + sum(client.generated[one] for one in streams)
            rounds = [_round(client, workload, streams) for _ in range(ROUNDS)]
        seconds, decoded = statistics.median_low(rounds)
        if workload.prompt:
            share = prefill_operations(client.source, workload.prompt) / seconds / limits.matrix_rate
            yield Speed(model.name, workload.name, OURS, workload.prompt / seconds, share, "the matrix rate")
            if streams:
                yield Speed(model.name, f"{workload.name}: their decode", OURS, decoded / seconds)
        else:
            context = before + sum(one.decoded for one in rounds) / 2
            moved = decode_bytes(client.source, client.core.info.block_size, len(streams), context)
            share = moved * decoded / len(streams) / seconds / limits.bandwidth
            yield Speed(model.name, workload.name, OURS, decoded / seconds, share, "the bandwidth")
        shares.append(share)
        waits += [f"{one.filename}:{one.lineno}" for one in noted if "synchroniz" in str(one.message)]
    yield Check(f"waits for all the queued work {sorted(set(waits))}", len(waits), 0)
    yield _keep_profile(client, workloads[shares.index(min(shares))], output / model.name.replace(" ", "-"))


@contextmanager
def _streams(client: Client, workload: Workload) -> Iterator[list[str]]:
    """Entered once all of the workload's streams decode."""
    streams = [
        client.add(client.random_prompt(context), SamplingParams(ignore_eos=True, **sampling))
        for context, sampling in zip(workload.contexts, cycle(workload.samplings))
    ]
    client.await_first_tokens(streams)
    yield streams
    for one in streams:
        client.core.abort(one)
    client.step()


def _round(client: Client, workload: Workload, streams: list[str]) -> _Round:
    prompt, before = client.random_prompt(workload.prompt), sum(client.generated[one] for one in streams)
    began = time.perf_counter()
    if prompt:
        client.await_first_tokens([client.add(prompt, SamplingParams(max_tokens=1, temperature=0))])
    else:
        for _ in range(workload.steps):
            client.step()
    return _Round(time.perf_counter() - began, sum(client.generated[one] for one in streams) - before)


@contextmanager
def _noting_waits(device: str) -> Iterator[list[warnings.WarningMessage]]:
    """Collects warnings, which torch then gives at each operation that waits for all of a GPU's work."""
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("warn")
    with warnings.catch_warnings(record=True, action="always") as noted:
        yield noted
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("default")


def _keep_profile(client: Client, workload: Workload, folder: Path) -> str:
    with _streams(client, workload) as streams, profile() as profiler:
        _round(client, workload._replace(steps=_PROFILED_STEPS), streams)
    folder.mkdir(parents=True, exist_ok=True)
    profiler.export_chrome_trace(str(folder / "trace.json.gz"))
    table = profiler.key_averages().table(sort_by="self_device_time_total", row_limit=40)
    (folder / "kernels.txt").write_text(f"{workload.name}\n{table}")
    return f"the profile of '{workload.name}' is in {folder}"
