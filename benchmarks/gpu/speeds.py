"""The whole engine, from the scheduler to the text, without HTTP."""

import random
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from benchmarks.gpu.models import Shape
from saltgate.engine.core.loop import EngineCore
from saltgate.engine.formats.int4 import GROUP
from saltgate.engine.messages import Delta, Generate
from saltgate.engine.sampling_params import SamplingParams

_ROUNDS = 3
_STEPS_A_ROUND = 32
_WEIGHT_BYTES = {"none": 2, "int8": 1, "fp8": 1, "int4": 0.5 + 4 / GROUP}


def memory_bandwidth() -> float:
    """Bytes a second that a large copy reads and writes."""
    source, target = torch.rand(2, 2**28, device="cuda")
    times: list[float] = []
    for _ in range(10):
        began, ended = (torch.Event("cuda", enable_timing=True) for _ in range(2))
        began.record()
        target.copy_(source)
        ended.record()
        ended.synchronize()
        times.append(began.elapsed_time(ended) / 1000)
    return float(2 * source.nbytes / min(times))


def weight_bytes(shape: Shape, quantization: str) -> float:
    """That each step reads. A quantized model's head is int8."""
    layers = shape.num_hidden_layers * sum(outputs * inputs for outputs, inputs in shape.matrices())
    head = shape.vocab_size * shape.hidden_size
    return layers * _WEIGHT_BYTES[quantization] + head * (2 if quantization == "none" else 1)


def decode_step_seconds(core: EngineCore, streams: int, context: int, **sampling: float) -> float:
    """The streams have `context` tokens before the first round."""
    times = []
    with _requests(core, streams, context, SamplingParams(max_tokens=1024, **sampling)):  # type: ignore[arg-type]
        for _ in range(4):  # one of them records the graph
            core.step()
        for _ in range(_ROUNDS):
            began = time.perf_counter()
            with _no_waiting_for_the_device():
                deltas = sum(len(core.step()) for _ in range(_STEPS_A_ROUND))
            times.append((time.perf_counter() - began) / _STEPS_A_ROUND)
            assert deltas == streams * _STEPS_A_ROUND
    return statistics.median(times)


def prefill_seconds(core: EngineCore, tokens: int) -> float:
    times = []
    for _ in range(_ROUNDS):
        began = time.perf_counter()
        with _requests(core, 1, tokens, SamplingParams(max_tokens=1, temperature=0)):
            times.append(time.perf_counter() - began)
    return statistics.median(times)


@contextmanager
def _requests(core: EngineCore, count: int, length: int, sampling: SamplingParams) -> Iterator[None]:
    """Entered once each has its first token."""
    names = set(map(str, range(count)))
    for name in names:
        core.add(Generate(name, random.choices(range(core.info.vocab_size), k=length), sampling, b""))
    waiting = set(names)
    while waiting:
        waiting -= {event.request_id for event in core.step() if isinstance(event, Delta)}
    yield
    for name in names:
        core.abort(name)
    core.step()


@contextmanager
def _no_waiting_for_the_device() -> Iterator[None]:
    """Torch raises an error at any operation that waits for all the queued work."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
