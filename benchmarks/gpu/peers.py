"""The uniform workloads on `transformers` and on vLLM, with random weights of their own."""

import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu.models import Model
from benchmarks.gpu.results import Result, Speed
from benchmarks.gpu.workloads import ROUNDS, Workload

_WARM_UP_STEPS = 4  # in which torch compiles a step and captures it
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_FOR_VLLM = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


def time_transformers(model: Model, device: str, workloads: list[Workload]) -> Iterator[Result]:
    """With a static cache on a GPU, `generate` runs its decode steps under `torch.compile`."""
    os.environ.update(_OFFLINE)
    library = import_module("transformers")
    yield f"transformers {library.__version__}"
    with tempfile.TemporaryDirectory() as folder, torch.device(device):
        model.write_config(Path(folder))
        config = library.AutoConfig.from_pretrained(folder)
        network = library.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    def token_times(prompts: Tensor, tokens: int) -> list[float]:
        """The time of the start, and of each step's end."""
        times = [time.perf_counter()]

        def note_time(token_ids: Tensor, *_: Any, **__: Any) -> Tensor:
            torch.get_device_module(device).synchronize()
            times.append(time.perf_counter())
            return token_ids.new_zeros(len(token_ids), dtype=torch.bool)

        settings = {
            "max_new_tokens": tokens,
            "do_sample": False,
            "eos_token_id": None,
            "cache_implementation": "static",
        }
        network.generate(
            prompts, attention_mask=torch.ones_like(prompts), stopping_criteria=[note_time], **settings
        )
        return times

    for workload in workloads:
        if workload.prompt:
            rounds = (token_times(_prompts(model, workload).to(device), 1) for _ in range(ROUNDS))
            rate = workload.prompt / statistics.median(end - start for start, end in rounds)
        else:
            times = token_times(_prompts(model, workload).to(device), _WARM_UP_STEPS + workload.steps)
            rate = len(workload.contexts) / statistics.median(
                end - start for start, end in pairwise(times[_WARM_UP_STEPS:])
            )
        yield Speed(model.name, workload.name, "transformers", rate)


def time_vllm(model: Model, workloads: list[Workload]) -> Iterator[Result]:
    """A decode step is the difference between a long reply and one of a token, both to cached prompts."""
    os.environ.update(_OFFLINE | _FOR_VLLM)
    vllm = import_module("vllm")
    yield f"vLLM {vllm.__version__}"
    with tempfile.TemporaryDirectory() as folder:
        model.write_config(Path(folder))
        llm = vllm.LLM(
            folder,
            load_format="dummy",
            skip_tokenizer_init=True,
            enable_prefix_caching=True,
            max_num_seqs=128,
        )

    def seconds(prompts: Tensor, tokens: int) -> float:
        requests = [{"prompt_token_ids": one} for one in prompts.tolist()]
        sampling = vllm.SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False)
        began = time.perf_counter()
        llm.generate(requests, sampling, use_tqdm=False)
        return time.perf_counter() - began

    for workload in workloads:
        if workload.prompt:
            rate = workload.prompt / statistics.median(
                seconds(_prompts(model, workload), 1) for _ in range(ROUNDS)
            )
        else:
            prompts, steps = _prompts(model, workload), ROUNDS * workload.steps
            first = min(seconds(prompts, 1) for _ in range(ROUNDS))
            rate = len(prompts) * steps / (seconds(prompts, 1 + steps) - first)
        yield Speed(model.name, workload.name, "vLLM", rate)


def _prompts(model: Model, workload: Workload) -> Tensor:
    lengths = workload.contexts or (workload.prompt,)
    return torch.randint(model.shape.vocab_size - 1, (len(lengths), lengths[0]))
