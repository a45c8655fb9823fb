from engine.kernels.reference.kernels import Kernels, Product

__all__ = ["Kernels", "Product"]
