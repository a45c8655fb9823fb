"""What is timed."""

from typing import Any, NamedTuple

ROUNDS = 3


class Workload(NamedTuple):
    """Streams with these `contexts` decode for some `steps`, or for as long as a cold `prompt` is read.

    The streams take their settings from `samplings` in turn. With a prompt, its tokens are the ones counted.
    """

    name: str
    contexts: tuple[int, ...] = ()
    prompt: int = 0
    samplings: tuple[dict[str, Any], ...] = ({"temperature": 0},)
    steps: int = 32

    @property
    def is_uniform(self) -> bool:
        """Whether its requests are all alike, which is all that the other engines are asked for."""
        return len(set(self.contexts)) + bool(self.prompt) == 1


MIXED_SAMPLINGS: tuple[dict[str, Any], ...] = (
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 0.7, "top_k": 20, "repetition_penalty": 1.05},
)
WORKLOADS = [
    Workload("decode, 1 stream", (128,)),
    Workload("prefill of 4,096", prompt=4096),
    Workload("decode, 16 streams at 1k", (1024,) * 16),
    Workload("decode, 128 streams at 1k", (1024,) * 128),
    # As many tokens in all as the one before, so that the two can be compared.
    Workload("decode, 128 mixed streams", (32_768, *[256, 1292] * 63, 780), samplings=MIXED_SAMPLINGS),
    Workload("decode, 1 stream at 32k", (32_768,)),
    Workload("prefill of 4,096 beside 16 streams", (1024,) * 16, prompt=4096),
]
