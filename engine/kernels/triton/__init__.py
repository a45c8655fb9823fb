"""Triton kernels for GPUs."""

from saltgate.engine.kernels.triton.kernels import TritonKernels

__all__ = ["TritonKernels"]
