from importlib.util import find_spec

import torch

from engine.config import KernelChoice
from engine.errors import ModelError
from engine.kernels.reference import Kernels


def select_kernels(choice: KernelChoice, device: torch.device, threads: int) -> Kernels:
    """The kernels asked for, or with "auto" the fastest that this installation has for the device."""
    if choice == "reference":
        return Kernels()
    return _for_gpu(choice, device) if device.type == "cuda" else _for_cpu(choice, threads)


def is_before_ampere(gpu: torch.device) -> bool:
    return torch.cuda.get_device_capability(gpu) < (8, 0)


def _for_gpu(choice: KernelChoice, device: torch.device) -> Kernels:
    if choice not in ("auto", "triton"):
        raise ModelError(f"the {choice} kernels run on a CPU, but the device is a GPU")
    if is_before_ampere(device):
        return _fall_back(choice, "the Triton kernels need a GPU of compute capability 8.0 or more")
    if find_spec("triton") is None:
        return _fall_back(choice, "Triton is not installed")
    from engine.kernels.triton import TritonKernels

    return TritonKernels(device)


def _for_cpu(choice: KernelChoice, threads: int) -> Kernels:
    if choice == "triton":
        raise ModelError("the triton kernels run on a GPU, but the device is a CPU")
    if find_spec("engine.kernels.cpu._native") is None:
        return _fall_back(
            choice, "the C++ kernels were not built; reinstall with a C++ compiler and Python's headers"
        )
    from engine.kernels.cpu.kernels import CpuKernels, instruction_sets

    available = instruction_sets()
    if choice != "auto" and choice not in available:
        raise ModelError(f"this processor cannot run the {choice} kernels; it has {', '.join(available)}")
    return CpuKernels(available[0] if choice == "auto" else choice, threads)


def _fall_back(choice: KernelChoice, reason: str) -> Kernels:
    if choice != "auto":
        raise ModelError(f"cannot use the {choice} kernels: {reason}")
    kernels = Kernels()
    kernels.description += f" (slow: {reason})"
    return kernels
