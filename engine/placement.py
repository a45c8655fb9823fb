"""Where and how a model runs: the settings, completed by a look at the machine."""

from dataclasses import dataclass
from typing import Self

import torch

from engine import machine
from engine.config import Device, EngineConfig, Quantization
from engine.distributed.group import Group
from engine.distributed.shards import Shard
from engine.errors import ModelError
from engine.formats.fp8 import FP8
from engine.formats.kv import NARROW, KVTypes, name_of
from engine.kernels.reference import Kernels
from engine.kernels.selection import is_before_ampere, select_kernels

_DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "half": torch.float16,
    "float32": torch.float32,
    "float": torch.float32,
}


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype  # of the weights and the KV cache, where they are not quantized
    quantization: Quantization
    kv_types: KVTypes
    kernels: Kernels
    threads: int  # of this rank
    group: Group

    @classmethod
    def choose(
        cls,
        config: EngineConfig,
        checkpoint_dtype: str,
        published: Quantization | None = None,
        kernels: Kernels | None = None,
        rank: int = 0,
    ) -> Self:
        """`published` is the format that suits a checkpoint which is already quantized.

        Given `kernels` are another model's, whose threads this one is to share.
        """
        device = _device(config.device)
        dtype = _DTYPES.get(checkpoint_dtype if config.dtype == "auto" else config.dtype, torch.float32)
        if (
            config.dtype == "auto"
            and device.type == "cuda"
            and (dtype == torch.float32 or is_before_ampere(device))
        ):
            dtype = torch.float16  # older GPUs have no bfloat16
        group = Group(Shard(rank, ranks := config.tensor_parallel_size))
        if ranks > 1:
            group.check_possible(device)
        threads = max(1, (config.threads or machine.usable_cores()) // ranks)
        kernels = kernels or select_kernels(config.kernels, device, threads)
        if published == "fp8" and not kernels.has_fp8:
            published = "int8"
        quantization = config.quantization or published or ("int8" if device.type == "cpu" else "none")
        wanted = config.key_cache_dtype, config.value_cache_dtype
        kv_types = KVTypes(*(NARROW.get(name or config.kv_cache_dtype, dtype) for name in wanted))
        if (quantization == "fp8" or FP8 in kv_types) and not kernels.has_fp8:
            raise ModelError("fp8 needs a GPU of compute capability 8.9 or more; use int8, which is as small")
        return cls(device, dtype, quantization, kv_types, kernels, threads, group)

    @property
    def shard(self) -> Shard:
        return self.group.shard

    @property
    def activation_dtype(self) -> torch.dtype:
        # Activations are too small to matter for a CPU's memory traffic, and it computes in float32 anyway.
        return torch.float32 if self.device.type == "cpu" else self.dtype

    @property
    def weight_format(self) -> str:
        return name_of(self.dtype) if self.quantization == "none" else self.quantization

    @property
    def free_rows(self) -> float:
        return self.kernels.free_rows(self.weight_format)

    def describe(self) -> str:
        if self.device.type == "cuda":
            device = f"GPU ({torch.cuda.get_device_name(self.device)})"
        else:
            device = f"CPU ({self.threads} thread{'s' * (self.threads > 1)})"
        if self.shard.size > 1:
            device = f"{self.shard.size} ranks, each on a {device}"
        formats = f"{self.weight_format} weights"
        if self.kv_types != (self.dtype, self.dtype):
            formats += f", {name_of(self.kv_types.keys)} keys, {name_of(self.kv_types.values)} values"
        return f"{device}, {formats}, {self.kernels.description}"


def _device(choice: Device) -> torch.device:
    if choice != "cpu" and torch.cuda.is_available():
        return torch.device("cuda")
    if choice == "cuda":
        raise ModelError("the device is set to cuda, but torch finds no GPU")
    return torch.device("cpu")
