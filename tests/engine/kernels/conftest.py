from importlib.util import find_spec

import pytest
import torch

from tests.support.kernels import IMPLEMENTATIONS, INSTRUCTION_SETS, TRITON_DEVICE, Subject, cpu_kernels


@pytest.fixture(params=IMPLEMENTATIONS)
def subject(request, missing):
    name, dtype = request.param
    if name != "triton":
        return Subject(cpu_kernels(name, missing), dtype, torch.device("cpu"), torch.float32)
    if find_spec("triton") is None:
        missing("Triton", "it exists only for Linux: pip install triton")
    from saltgate.engine.kernels.triton import TritonKernels

    return Subject(TritonKernels(TRITON_DEVICE), dtype, TRITON_DEVICE, dtype)


@pytest.fixture(params=INSTRUCTION_SETS)
def native(request, missing):
    torch.manual_seed(0)
    return cpu_kernels(request.param, missing)
