"""Chooses among the reference, C++ and Triton kernels."""

import logging
import os
import shutil
import sysconfig
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import torch

from saltgate.engine.config import KernelChoice
from saltgate.engine.errors import ModelError
from saltgate.engine.kernels.layout import NodeThreads
from saltgate.engine.kernels.reference.kernels import Kernels

_log = logging.getLogger(__name__)


def select_kernels(
    choice: KernelChoice, device: torch.device, threads: int, nodes: Sequence[NodeThreads] = ()
) -> Kernels:
    """The kernels asked for, or with "auto" the fastest that this installation has for the device."""
    if choice == "reference":
        return Kernels()
    return _for_gpu(choice, device) if device.type == "cuda" else _for_cpu(choice, threads, nodes)


def is_before_ampere(gpu: torch.device) -> bool:
    return torch.cuda.get_device_capability(gpu) < (8, 0)


def _for_gpu(choice: KernelChoice, device: torch.device) -> Kernels:
    if choice not in ("auto", "triton"):
        raise ModelError(f"the {choice} kernels run on a CPU, but the device is a GPU")
    if is_before_ampere(device):
        return _fall_back(choice, "the Triton kernels need a GPU of compute capability 8.0 or more")
    if find_spec("triton") is None:
        return _fall_back(choice, "Triton is not installed")
    if lack := _what_triton_lacks():
        return _fall_back(choice, lack)
    from saltgate.engine.kernels.triton import TritonKernels

    return TritonKernels(device)


def _what_triton_lacks() -> str | None:
    """What is missing for Triton to build the C module that launches each kernel, or `None`."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"Triton needs a C compiler, and finds no {' or '.join(compilers)}; install one, or set CC"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Triton needs Python's headers; install them (python3-dev on Debian)"
    return None


def _for_cpu(choice: KernelChoice, threads: int, nodes: Sequence[NodeThreads]) -> Kernels:
    if choice == "triton":
        raise ModelError("the triton kernels run on a GPU, but the device is a CPU")
    if find_spec("saltgate.engine.kernels.cpu._native") is None:
        return _fall_back(
            choice, "the C++ kernels were not built; reinstall with a C++ compiler and Python's headers"
        )
    from saltgate.engine.kernels.cpu.kernels import CpuKernels

    return CpuKernels(_instruction_set(choice), threads, nodes)


def _instruction_set(choice: KernelChoice) -> str:
    """The one asked for, or with "auto" the fastest that passes its check against the portable code."""
    from saltgate.engine.kernels.cpu.kernels import fault_of, instruction_sets

    available = instruction_sets()
    if choice != "auto" and choice not in available:
        raise ModelError(f"this processor cannot run the {choice} kernels; it has {', '.join(available)}")
    for name in available if choice == "auto" else [choice]:
        if (fault := fault_of(name)) is None:
            return name
        failure = f"the {name} kernels failed their check on this machine: {fault}"
        if choice == "auto":
            _log.warning("%s; slower ones are used", failure)
    raise ModelError(failure)


def _fall_back(choice: KernelChoice, reason: str) -> Kernels:
    if choice != "auto":
        raise ModelError(f"cannot use the {choice} kernels: {reason}")
    kernels = Kernels()
    kernels.description += f" (slow: {reason})"
    return kernels
