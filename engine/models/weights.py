from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.checkpoint import Checkpoint
from engine.errors import ModelError
from engine.kernels.int8 import quantize
from engine.kernels.reference import Product
from engine.placement import Placement


class Weights:
    """Reads a checkpoint's tensors one at a time, into the form that the kernels run on."""

    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        self._placement = placement
        self._files: dict[str, Path] = {}
        for path in checkpoint.weight_files():
            try:
                with safe_open(path, "pt") as file:
                    self._files |= dict.fromkeys(file.keys(), path)
            except (SafetensorError, OSError) as error:
                raise ModelError(f"cannot read {path}: {error}") from error

    def matrix(self, name: str, rows: int, columns: int) -> Tensor:
        return self._read(name, (rows, columns)).to(self._placement.device, self._placement.dtype, copy=True)

    def vector(self, name: str, length: int) -> Tensor:
        return self._read(name, (length,)).to(
            self._placement.device, self._placement.activation_dtype, copy=True
        )

    def linear(self, outputs: Mapping[str, int], inputs: int, *, bias: bool = False) -> Product:
        """One product for the named layers, which share their input; their outputs lie side by side."""
        matrices = [self.matrix(f"{name}.weight", rows, inputs) for name, rows in outputs.items()]
        product = self.product(torch.cat(matrices))
        if not bias:
            return product
        biases = torch.cat([self.vector(f"{name}.bias", rows) for name, rows in outputs.items()])
        return lambda x: product(x).add_(biases)

    def product(self, weight: Tensor) -> Product:
        if self._placement.quantization == "int8":
            return self._placement.kernels.int8_product(quantize(weight))
        return self._placement.kernels.dense_product(weight)

    def _read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._files:
            raise ModelError(f"the checkpoint has no tensor {name}")
        # Opened for each tensor, so that the file's pages do not pile up in our resident memory.
        with safe_open(self._files[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise ModelError(f"{name} has shape {tuple(tensor.shape)}, but config.json implies {shape}")
        return tensor
