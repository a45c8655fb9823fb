from engine.kernels.reference.kernels import Kernels, Product, Replay

__all__ = ["Kernels", "Product", "Replay"]
