"""Triton kernels for GPUs."""

from engine.kernels.triton.kernels import TritonKernels

__all__ = ["TritonKernels"]
