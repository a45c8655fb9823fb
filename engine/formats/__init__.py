"""The quantized forms of weights and of the KV cache, in plain torch. Kernels may lay them out anew."""
