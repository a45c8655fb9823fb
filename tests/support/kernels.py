from importlib.util import find_spec

import pytest
import torch

from saltgate.engine.kernels.reference.kernels import Kernels

INSTRUCTION_SETS = ["portable", "avx2", "avx512_vnni", "avx512_bf16", "amx", "arm_dotprod", "arm_i8mm"]
WITH_BFLOAT16_DOT = {"avx512_bf16", "amx", "arm_i8mm"}
TOLERANCES = {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}
HAS_GPU = torch.cuda.is_available()
TRITON_DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
REFERENCE = Kernels()

# Triton's interpreter gets bfloat16 products wrong, so without a GPU that type is only compiled.
IMPLEMENTATIONS = [
    pytest.param((name, dtype), id=f"{name}-{dtype}")
    for name in [*INSTRUCTION_SETS, "triton"]
    for dtype in TOLERANCES
    if HAS_GPU or (name, dtype) != ("triton", torch.bfloat16)
]
# The interpreter is slow, so in CI each case of a long sweep has one of its two types.
triton_types_in_turn = (lambda test: test) if HAS_GPU else pytest.mark.in_turn("subject", among="triton")


class Subject:
    def __init__(self, kernels, dtype, device, activations):
        self.kernels, self.dtype, self.device, self.activations = kernels, dtype, device, activations
        torch.manual_seed(0)

    def random(self, *shape):
        return torch.randn(shape).to(self.device, self.activations)

    def assert_close(self, actual, expected, dtype=None):
        tolerance = TOLERANCES[dtype or self.activations]
        torch.testing.assert_close(
            actual, expected, atol=tolerance, rtol=tolerance, equal_nan=dtype is not None
        )


def cpu_kernels(name, missing, threads=3, nodes=()):
    if find_spec("saltgate.engine.kernels.cpu._native") is None:
        missing("The C++ extension", "apt-get install g++ python3-dev, then make -B setup")
    from saltgate.engine.kernels.cpu.kernels import CpuKernels, instruction_sets

    if name not in instruction_sets():
        pytest.skip(f"this processor has no {name}")
    return CpuKernels(name, threads, nodes)
