"""The fused operations that models are made of: a torch reference, C++ for CPUs and Triton for GPUs."""
