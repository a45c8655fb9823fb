from engine.kernels.reference.kernels import (
    DenseMatrix,
    Kernels,
    Mixture,
    NormedProduct,
    Product,
    Recorder,
    Replay,
)

__all__ = ["DenseMatrix", "Kernels", "Mixture", "NormedProduct", "Product", "Recorder", "Replay"]
