"""An engine's settings."""

import math
import re
from typing import Literal, get_args

from msgspec import Struct

from saltgate.engine.errors import ModelError

Device = Literal["auto", "cpu", "cuda"]
DType = Literal["auto", "bfloat16", "float", "float16", "float32", "half"]
KernelChoice = Literal[
    "auto",
    "reference",
    "portable",
    "avx2",
    "avx512_vnni",
    "avx512_bf16",
    "amx",
    "arm_dotprod",
    "arm_i8mm",
    "triton",
]
Quantization = Literal["none", "int8", "int4", "fp8"]
Speculative = Literal["off", "ngram", "suffix", "draft", "eagle3", "mtp"]
CacheDType = Literal["auto", "none", "fp8", "fp8_e4m3", "int8", "int4"]

WITH_DRAFT_MODEL = "draft", "eagle3"
"""The kinds of speculation that need a `draft_model`."""

_CHOICES = {
    "device": Device,
    "dtype": DType,
    "kernels": KernelChoice,
    "quantization": Quantization,
    "speculative": Speculative,
    "kv_cache_dtype": CacheDType,
    "key_cache_dtype": CacheDType,
    "value_cache_dtype": CacheDType,
}
_COUNTS = (
    "block_size",
    "first_token_target_ms",
    "kv_cache_tokens",
    "max_model_len",
    "max_num_batched_tokens",
    "max_num_seqs",
    "per_token_target_ms",
    "pipeline_parallel_size",
    "tensor_parallel_size",
    "threads",
)


class TierConfig(Struct, frozen=True, kw_only=True):
    """Where blocks are kept beyond the device. The engine has `folder` to itself."""

    ram_tokens: int | None = 0
    disk_tokens: int | None = 0
    folder: str | None = None


class EngineConfig(Struct, frozen=True, kw_only=True):
    """How to run one model. `None` leaves the choice to the engine, which looks at the machine."""

    model: str
    device: Device = "auto"
    dtype: DType = "auto"
    quantization: Quantization | None = None
    weights_dir: str | None = None
    kv_cache_dtype: CacheDType = "auto"
    key_cache_dtype: CacheDType | None = None
    value_cache_dtype: CacheDType | None = None
    kernels: KernelChoice = "auto"
    threads: int | None = None
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    pipeline_layer_partition: str | None = None
    block_size: int = 16
    kv_cache_tokens: int | None = None
    gpu_memory_utilization: float = 0.9
    cpu_offload_gb: float = 0  # GiB of each device's weights that are kept off it
    max_model_len: int | None = None
    max_num_seqs: int = 128
    max_num_batched_tokens: int | None = None
    speculative: Speculative | None = None
    draft_model: str | None = None
    first_token_target_ms: int | None = None
    per_token_target_ms: int | None = None
    tiers: TierConfig = TierConfig()
    has_peers: bool = False  # with which it trades blocks
    # Engines that share a machine split the memory and the disk that one alone would take.
    memory_share: float = 1.0
    host_share: float | None = None  # of RAM and disk, where that is not its share of its GPU
    weight_bytes_to_come: int = 0  # of the models that load after this one, if they too run on the CPU

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) is not None and value not in get_args(choices):
                raise ModelError(f"{name} must be one of {', '.join(get_args(choices))}, not {value!r}")
        for name in _COUNTS:
            if (value := getattr(self, name)) is not None and value < 1:
                raise ModelError(f"{name} must be at least 1, not {value}")
        if not 0 < self.gpu_memory_utilization <= 1:
            raise ModelError("gpu_memory_utilization must be above 0 and at most 1")
        if not 0 <= self.cpu_offload_gb < math.inf:
            raise ModelError(f"cpu_offload_gb must be a number of GiB from 0 up, not {self.cpu_offload_gb}")
        if self.speculative in WITH_DRAFT_MODEL and not self.draft_model:
            raise ModelError(f"speculative is {self.speculative}, but no draft_model is given")
        if self.draft_model and self.speculative in ("ngram", "suffix", "mtp"):
            raise ModelError(f"a draft_model is given, but speculative is {self.speculative}")
        if (counts := self.layers_by_stage) and len(counts) != self.pipeline_parallel_size:
            raise ModelError(
                f"pipeline_layer_partition has {len(counts)} stages, but pipeline_parallel_size is "
                f"{self.pipeline_parallel_size}"
            )

    @property
    def layers_by_stage(self) -> list[int]:
        """The numbers in `pipeline_layer_partition`."""
        if (given := self.pipeline_layer_partition) is None:
            return []
        if not (isinstance(given, str) and re.fullmatch(r"[1-9]\d{0,8}(, *[1-9]\d{0,8})*", given)):
            raise ModelError(
                f"pipeline_layer_partition must be each stage's number of layers, as '18,14', not {given!r}"
            )
        return list(map(int, given.split(",")))
