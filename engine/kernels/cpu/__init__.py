"""C++ kernels for CPUs. `native/` holds their source, and `kernels.py` hands them tensors."""
