"""The steps of a run. Those that matter most come first, since the last may find no time left."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
import triton

from benchmarks.gpu import checks, peers
from benchmarks.gpu.models import EXPERTS, HYBRID, LLAMA_1B, LLAMA_8B, Model, Shape, of_each_family
from benchmarks.gpu.offloading import compare_offloaded
from benchmarks.gpu.replies import compare_replies
from benchmarks.gpu.results import Check, Result
from benchmarks.gpu.speeds import time_engine
from benchmarks.gpu.steps import Step
from benchmarks.gpu.traffic import survive_traffic
from benchmarks.gpu.workloads import WORKLOADS
from saltgate.engine.kernels.reference.kernels import Kernels
from saltgate.engine.kernels.selection import select_kernels

_SMALL = Shape(1024, 2048, 2, 8, 2, 128, 4096)
_MATRIX_SIDE = 8192


def describe_machine() -> str:
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}"


def untimed_steps(*, has_fp8: bool) -> list[Step]:
    """These may run at once. They take most of their time to compile."""
    groups = {
        f"{name} of {model.name}": partial(group, model.shape)
        for model in (LLAMA_8B, LLAMA_1B)
        for name, group in checks.OF_A_SHAPE.items()
    }
    kernels = [
        Step(f"right: {name}", partial(_check_kernels, group))
        for name, group in (checks.OF_FAMILIES | groups).items()
    ]
    llama, *_ = families = of_each_family(_SMALL, window=200)
    formats = [llama.in_formats("int8", "int8"), llama.in_formats("int4"), llama.in_formats("none", "int4")]
    formats += [llama.in_formats("fp8", "fp8")] * has_fp8
    [mixtral] = (one for one in families if one.name == "mixtral")
    sparse = mixtral._replace(config=mixtral.config | {"num_local_experts": 16, "num_experts_per_tok": 2})
    offloaded = [
        Step(f"right: {model.name}, offloaded", partial(compare_offloaded, model, "cuda"))
        for model in (sparse, sparse.in_formats("int8"), sparse.in_formats("int4"))
    ]
    replies = [
        Step(f"right: {model.name}", partial(compare_replies, model, "cuda", 512))
        for model in families + formats
    ]
    return kernels + replies + offloaded


def timed_steps(output: Path, *, has_fp8: bool) -> list[Step]:
    """Each of these needs the whole GPU."""
    uniform = [one for one in WORKLOADS if one.is_uniform]

    def ours(model: Model) -> Step:
        return Step(
            f"fast: {model.name}", partial(time_engine, model, "cuda", WORKLOADS, _MATRIX_SIDE, output)
        )

    def others(model: Model) -> list[Step]:
        runs = {
            "vllm": partial(peers.time_vllm, model, uniform),
            "transformers": partial(peers.time_transformers, model, "cuda", uniform),
        }
        return [Step(f"peer: {name} {model.name}", run) for name, run in runs.items() if find_spec(name)]

    formats = [
        LLAMA_8B.in_formats("int8"),
        LLAMA_8B.in_formats("int4"),
        *[LLAMA_8B.in_formats("fp8")] * has_fp8,
    ]
    return [
        Step("alive", partial(survive_traffic, LLAMA_8B, "cuda", 128, 64)),
        *map(ours, (LLAMA_8B, LLAMA_1B, EXPERTS)),
        *others(LLAMA_8B),
        *map(ours, (HYBRID, *formats)),
        *others(LLAMA_1B),
        *others(EXPERTS),
    ]


def _check_kernels(group: Callable[[Kernels, torch.device], Iterator[Check]]) -> Iterator[Result]:
    torch.manual_seed(0)
    return group(select_kernels("triton", device := torch.device("cuda"), threads=1), device)
