"""Where and how a model runs: the settings, completed by a look at the machine."""

from dataclasses import dataclass
from typing import Self

import torch

from engine import machine
from engine.config import Device, EngineConfig, Quantization
from engine.errors import ModelError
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
    dtype: torch.dtype  # of the KV cache, and of weights that are not quantized
    quantization: Quantization
    kernels: Kernels
    threads: int

    @classmethod
    def choose(cls, config: EngineConfig, checkpoint_dtype: str) -> Self:
        device = _device(config.device)
        dtype = _DTYPES.get(checkpoint_dtype if config.dtype == "auto" else config.dtype, torch.float32)
        if (
            config.dtype == "auto"
            and device.type == "cuda"
            and (dtype == torch.float32 or is_before_ampere(device))
        ):
            dtype = torch.float16  # older GPUs have no bfloat16
        threads = config.threads or machine.usable_cores()
        quantization = config.quantization or ("int8" if device.type == "cpu" else "none")
        return cls(device, dtype, quantization, select_kernels(config.kernels, device, threads), threads)

    @property
    def activation_dtype(self) -> torch.dtype:
        # Activations are too small to matter for a CPU's memory traffic, and it computes in float32 anyway.
        return torch.float32 if self.device.type == "cpu" else self.dtype

    @property
    def weight_format(self) -> str:
        return str(self.dtype).removeprefix("torch.") if self.quantization == "none" else self.quantization

    def describe(self) -> str:
        if self.device.type == "cuda":
            device = f"GPU ({torch.cuda.get_device_name(self.device)})"
        else:
            device = f"CPU ({self.threads} threads)"
        return f"{device}, {self.weight_format} weights, {self.kernels.description}"


def _device(choice: Device) -> torch.device:
    if choice != "cpu" and torch.cuda.is_available():
        return torch.device("cuda")
    if choice == "cuda":
        raise ModelError("the device is set to cuda, but torch finds no GPU")
    return torch.device("cpu")
