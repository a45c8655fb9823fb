"""Model architectures, written once against `engine.kernels`."""
