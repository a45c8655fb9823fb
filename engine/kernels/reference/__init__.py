from engine.kernels.reference.kernels import Kernels, Product, Recorder, Replay

__all__ = ["Kernels", "Product", "Recorder", "Replay"]
