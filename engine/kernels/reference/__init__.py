from engine.kernels.reference.kernels import Kernels, NormedProduct, Product, Recorder, Replay

__all__ = ["Kernels", "NormedProduct", "Product", "Recorder", "Replay"]
