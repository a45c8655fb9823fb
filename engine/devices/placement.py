"""Where and how a model runs: the settings, completed by a look at the machine."""

from dataclasses import dataclass, replace
from typing import Self

import torch

from saltgate.engine.config import Device, EngineConfig, Quantization
from saltgate.engine.devices import gpus, machine, numa
from saltgate.engine.devices.collectives import RankGroup
from saltgate.engine.devices.quantization import OwnFormat, weight_formats
from saltgate.engine.devices.shard import Shard
from saltgate.engine.errors import ModelError
from saltgate.engine.formats.fp8 import FP8
from saltgate.engine.formats.kv import QUANTIZED, KVTypes, name_of
from saltgate.engine.formats.sizes import KVFormats, PublishedFormat
from saltgate.engine.kernels.layout import KVShape, PagedKV
from saltgate.engine.kernels.reference.kernels import Kernels
from saltgate.engine.kernels.selection import is_before_ampere, select_kernels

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
    nominal_kv_types: KVTypes  # those that the settings name, with auto as unquantized
    kernels: Kernels
    threads: int  # of this rank
    group: RankGroup
    gpu_problem: str | None = None  # why it runs on the CPU of a machine that has a GPU
    published: PublishedFormat | None = None  # of the matrices that stay so, whatever `quantization` is

    @classmethod
    def choose(
        cls,
        config: EngineConfig,
        checkpoint_dtype: str,
        own_format: OwnFormat | None = None,
        kernels: Kernels | None = None,
        rank: int = 0,
        *,
        overflows_float16: bool = False,
    ) -> Self:
        """Picks the device, formats and kernels that `config` leaves open.

        `own_format` is the one that suits a checkpoint which is already quantized. Given `kernels` are
        another model's, whose threads this one is to share.
        """
        device, gpu_problem = _device(config.device)
        dtype = _DTYPES.get(checkpoint_dtype if config.dtype == "auto" else config.dtype, torch.float32)
        if config.dtype == "auto" and device.type == "cuda":
            if is_before_ampere(device):  # which has no bfloat16
                dtype = torch.float32 if overflows_float16 else torch.float16
            elif dtype == torch.float32 or overflows_float16:
                dtype = torch.bfloat16
        group = RankGroup(Shard(rank, ranks := config.tensor_parallel_size))
        if ranks > 1:
            group.check_possible(device)
        threads = max(
            1, (config.threads or machine.usable_cores()) // (ranks * config.pipeline_parallel_size)
        )
        nodes = numa.spread(threads, machine.usable_cpus())
        kernels = kernels or select_kernels(config.kernels, device, threads, nodes)
        quantization, published = weight_formats(
            config.quantization, own_format, is_gpu=device.type == "cuda"
        )
        # An int8 cache adds little to the error of quantized weights, and the C++ kernels read it fastest.
        is_native = device.type == "cpu" and quantization in kernels.own_products
        suits_int8 = is_native and _DTYPES.get(config.dtype) != torch.float32
        kv_types = _kv_types(config, dtype, auto=torch.int8 if suits_int8 else dtype)
        nominal = _kv_types(config, dtype, auto=dtype)
        if (config.quantization == "fp8" or FP8 in kv_types) and not kernels.has_fp8:
            raise ModelError("fp8 needs a GPU of compute capability 8.9 or more; use int8, which is as small")
        return cls(
            device, dtype, quantization, kv_types, nominal, kernels, threads, group, gpu_problem, published
        )

    def with_nominal_kv(self) -> Self:
        return replace(self, kv_types=self.nominal_kv_types)

    def unsharded(self) -> Self:
        """For weights that this rank holds alone."""
        return replace(self, group=RankGroup(Shard()))

    @property
    def shard(self) -> Shard:
        return self.group.shard

    @property
    def activation_dtype(self) -> torch.dtype:
        # Activations are too small to matter for a CPU's memory traffic, and it computes in float32 anyway.
        return torch.float32 if self.device.type == "cpu" else self.dtype

    @property
    def weight_format(self) -> str:
        """The format of most of the weights."""
        return self.published.name if self.published else self._unpublished_format

    @property
    def _unpublished_format(self) -> str:
        return name_of(self.dtype) if self.quantization == "none" else self.quantization

    @property
    def free_rows(self) -> float:
        return self.kernels.free_rows(self.weight_format)

    @property
    def kv_formats(self) -> KVFormats:
        return KVFormats(*map(name_of, self.kv_types))

    def allocate_kv(
        self, blocks: int, kv_heads: int, block_size: int, head_size: int, latent_size: int = 0
    ) -> PagedKV:
        shape = KVShape(blocks, kv_heads, block_size, head_size, latent_size)
        return self.kernels.allocate_kv(shape, self.kv_types, self.device)

    def allocate_floats(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape, device=self.device)

    def describe(self) -> str:
        if self.device.type == "cuda":
            device = f"GPU ({torch.cuda.get_device_name(self.device)})"
        else:
            device = f"CPU ({self.threads} thread{'s' * (self.threads > 1)})"
        if self.gpu_problem:
            device += f" (slow: the GPU is not used: {self.gpu_problem})"
        if self.shard.size > 1:
            device = f"{self.shard.size} ranks, each on a {device}"
        formats = f"{self.weight_format} weights"
        if self.published and self.published.is_for_experts_only:
            formats = f"{self.published.name} experts, other weights in {self._unpublished_format}"
        if self.kv_types != (self.dtype, self.dtype):
            formats += f", {self.kv_formats.keys} keys, {self.kv_formats.values} values"
        return f"{device}, {formats}, {self.kernels.description}"


def _kv_types(config: EngineConfig, unquantized: torch.dtype, auto: torch.dtype) -> KVTypes:
    types = QUANTIZED | {"none": unquantized, "auto": auto}
    names = config.key_cache_dtype, config.value_cache_dtype
    return KVTypes(*(types[name or config.kv_cache_dtype] for name in names))


def _device(choice: Device) -> tuple[torch.device, str | None]:
    """The device to run on, and the reason if a GPU is passed over."""
    if choice == "cpu":
        return torch.device("cpu"), None
    problem = gpus.why_unusable()
    if torch.cuda.is_available() and not problem:
        return torch.device("cuda"), None
    if choice == "cuda":
        cause = f"the GPU cannot be used: {problem}" if problem else "torch finds no GPU"
        raise ModelError(f"the device is set to cuda, but {cause}")
    return torch.device("cpu"), problem
