"""Whether a model with offloaded weights gives the very logprobs of the resident one, while experts move."""

from collections.abc import Iterator
from typing import Any

from benchmarks.gpu.client import Client
from benchmarks.gpu.models import Model
from benchmarks.gpu.results import Check, Result
from benchmarks.offloading import placed_experts
from saltgate.engine.messages import TokenLogprobs
from saltgate.engine.offloading.budget import GIB
from saltgate.engine.sampling_params import SamplingParams

# One token over and over favours a few experts, which must then be fetched.
_REPETITIVE = SamplingParams(max_tokens=80, temperature=0, logit_bias={7: 100}, logprobs=5)


def compare_offloaded(model: Model, device: str) -> Iterator[Result]:
    """`model` must be a mixture of experts."""
    settings: dict[str, Any] = {
        "device": device,
        "kv_cache_tokens": 512,
        "max_num_seqs": 2,
        "max_num_batched_tokens": 32,
    }
    resident = Client(model, **settings)
    expected, sizes = _reply(resident), resident.source.offloadable
    for name, size in (("half of the experts", sizes["experts"] / 2), ("every matrix", sum(sizes.values()))):
        client = Client(model, cpu_offload_gb=size / GIB, **settings)
        differing = sum(own != wanted for own, wanted in zip(_reply(client), expected, strict=True))
        yield Check(f"tokens whose logprobs differ with {name} offloaded", differing, 0)
        if size < sizes["experts"]:
            yield Check("whether no expert has moved", not placed_experts(client.core).swaps, 0)


def _reply(client: Client) -> list[TokenLogprobs]:
    request = client.add(list(range(50)), _REPETITIVE)
    client.finish_all()
    return client.logprobs[request]
