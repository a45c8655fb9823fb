"""Loads, shards and quantizes a model's weights."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from saltgate.engine.devices import machine
from saltgate.engine.devices.placement import Placement
from saltgate.engine.errors import ModelError
from saltgate.engine.formats.fp8 import Fp8Rows, to_fp8
from saltgate.engine.formats.int4 import Int4Groups
from saltgate.engine.formats.int8 import Int8Rows, to_int8
from saltgate.engine.kernels.reference.kernels import Product
from saltgate.engine.weights.joining import as_published, joined
from saltgate.engine.weights.outputs import Outputs, picked, sharded, stored_name, total_rows
from saltgate.engine.weights.published import Matrix, read_matrix
from saltgate.engine.weights.schemes import Scheme, own_format
from saltgate.engine.weights.shards import WHOLE, MatrixShard
from saltgate.engine.weights.store import WeightStore
from saltgate.engine.weights.tensors import Tensors

_FEWEST_WEIGHTS_A_TRIM = 2**23

_Format = TypeVar("_Format", Int8Rows, Fp8Rows, Int4Groups)


class NotCalibratedError(Exception):
    """An int4 matrix is not in the store yet."""


class Weights:
    """Gives a model its tensors, and its matrices as products in the format that was chosen."""

    computes_with_torch = False  # even where the kernels have products of their own

    def __init__(
        self, tensors: Tensors, scheme: Scheme | None, store: WeightStore | None, placement: Placement
    ) -> None:
        self._tensors = tensors
        self._scheme = scheme
        self._store = store
        self._placement = placement
        self._kernels = placement.kernels
        self._loaded, self._next_trim = 0, _FEWEST_WEIGHTS_A_TRIM

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def has_matrix(self, layer: str, rows: int, columns: int) -> bool:
        return self._tensors.has(f"{layer}.weight", (rows, columns))

    def table(self, layer: str, rows: int, columns: int) -> Tensor:
        return self._dense({layer: rows}, columns).to(self._placement.dtype)

    def vector(self, name: str, length: int) -> Tensor:
        vector = self._tensors.read(name, (length,))
        return vector.to(self._placement.device, self._placement.activation_dtype, copy=True)

    def differ(self, layer: str, other: str, rows: int, columns: int) -> bool:
        """Whether the checkpoint has a plain matrix for `layer` that is not `other`'s."""
        if f"{layer}.weight" not in self:
            return False
        one, another = (self._tensors.read(f"{name}.weight", (rows, columns)) for name in (layer, other))
        return not one.equal(another.to(one.dtype))

    def floats(self, name: str, *shape: int) -> Tensor:
        return self._tensors.read(name, shape).to(self._placement.device, torch.float32, copy=True)

    def unquantized(self, outputs: Outputs, inputs: int, shard: MatrixShard = WHOLE) -> Product:
        """A product that is never quantized, for a small matrix whose errors would count for much."""
        self._check_unbiased(outputs)
        return self._unquantized(outputs, inputs, shard)

    def logits(self, layer: str, rows: int, columns: int, *, bias: bool = False) -> Product:
        """A router's product, in float32 from its weights as stored. Rounding would change its choices."""
        weight, kernels = self._dense({layer: rows}, columns), self._kernels
        is_exact = self._placement.dtype is torch.float32
        product = kernels.dense_product(weight.float()) if is_exact else kernels.wide_product(weight)
        if bias:
            return kernels.with_bias(product, self.floats(f"{layer}.bias", rows))
        self._check_unbiased({layer: rows})
        return product

    def by_head(self, matrices: Tensor) -> Product:
        """The product of each head with its own one of these `matrices`, which are never quantized."""
        # Beside their own products, kernels that have any take bfloat16, so that torch has no part in a step.
        is_native = self._placement.weight_format in self._kernels.own_products
        dtype = torch.bfloat16 if is_native else self._placement.dtype
        return self._kernels.head_product(matrices.contiguous().to(dtype))

    def head(self, layer: str, rows: int, columns: int, table: Tensor | None) -> Product:
        """The product that gives the logits. `table` is the layer's matrix, if that is loaded already."""
        # No later layer evens out its errors, so it is never narrower than int8.
        if self._placement.quantization != "none":
            return self._int8({layer: rows}, columns)
        return self._kernels.dense_product(self.table(layer, rows, columns) if table is None else table)

    def linear(
        self, outputs: Outputs, inputs: int, shard: MatrixShard = WHOLE, *, bias: bool = False
    ) -> Product:
        """The product with a `shard` of the matrix whose whole shape is `outputs` by `inputs`."""
        product = self._product(outputs, inputs, shard)
        self._trim_heap(inputs * sum(map(total_rows, outputs.values())))
        if not bias:
            self._check_unbiased(outputs)
        if not (bias and shard.has_bias):
            return product
        biases = torch.cat(
            [picked(self.vector(f"{layer}.bias", total_rows(rows)), rows) for layer, rows in outputs.items()]
        )
        biases = biases if shard.rows is None else shard.of(biases)
        return self._kernels.with_bias(product, biases)

    def _trim_heap(self, weight_count: int) -> None:
        """Quantizing leaves gaps in the heap of about three times its results, which would pile up."""
        self._loaded += weight_count
        if self._loaded >= self._next_trim:
            machine.give_back_freed_memory()
            # A trim takes longer the more gaps there are.
            self._next_trim = self._loaded + max(_FEWEST_WEIGHTS_A_TRIM, self._loaded // 1024)

    def _check_unbiased(self, outputs: Outputs) -> None:
        # Some quantizers write biases of zeros for every layer.
        for layer, rows in outputs.items():
            if (name := f"{layer}.bias") in self and self._tensors.read(name, (total_rows(rows),)).any():
                raise ModelError(
                    f"the checkpoint has {name}, but config.json says that the layer has no bias"
                )

    def _unquantized(self, outputs: Outputs, inputs: int, shard: MatrixShard) -> Product:
        return self._kernels.dense_product(self._dense(outputs, inputs, shard).to(self._placement.dtype))

    def _product(self, outputs: Outputs, inputs: int, shard: MatrixShard) -> Product:
        if self._placement.published:
            parts = sharded(self._read(outputs, inputs), shard)
            if not all(isinstance(part, Tensor) for part in parts):
                return as_published(parts, self._placement)
        match self._placement.quantization:
            case "none":
                return self._unquantized(outputs, inputs, shard)
            case "int8":
                return self._int8(outputs, inputs, shard)
            case wanted if self._scheme and own_format(self._scheme) == wanted:
                return as_published(sharded(self._read(outputs, inputs), shard), self._placement)
            case "fp8":
                matrix = self._stored_or_quantized("fp8", Fp8Rows, to_fp8, outputs, inputs, shard)
                return self._kernels.fp8_product(matrix)
        return self._int4(outputs, inputs) if shard is WHOLE else self._calibrated(outputs, shard)

    def _int8(self, outputs: Outputs, inputs: int, shard: MatrixShard = WHOLE) -> Product:
        matrix = self._stored_or_quantized("int8", Int8Rows, to_int8, outputs, inputs, shard)
        return self._kernels.int8_product(matrix)

    def _int4(self, outputs: Outputs, inputs: int) -> Product:
        return self._calibrated(outputs, WHOLE)

    def _calibrated(self, outputs: Outputs, shard: MatrixShard) -> Product:
        if (stored := self._stored("int4", Int4Groups, outputs)) is None:
            raise NotCalibratedError
        return self._kernels.int4_product(shard.of(stored))

    def _stored_or_quantized(
        self,
        kind: str,
        form: type[_Format],
        quantize: Callable[[Tensor], _Format],
        outputs: Outputs,
        inputs: int,
        shard: MatrixShard,
    ) -> _Format:
        if (matrix := self._stored(kind, form, outputs, shard)) is None:
            matrix = quantize(self._dense(outputs, inputs, shard))
            if self._store:
                self._store.offer(kind, stored_name(outputs) + shard.suffix, matrix._asdict())
        return matrix

    def _stored(
        self, kind: str, form: type[_Format], outputs: Outputs, shard: MatrixShard = WHOLE
    ) -> _Format | None:
        if not (self._store and (found := self._store.get(kind, stored_name(outputs) + shard.suffix))):
            return None
        device, copy = self._placement.device, kind not in self._kernels.own_products  # those make their own
        return form(**{name: tensor.to(device, copy=copy) for name, tensor in found.items()})

    def _dense(self, outputs: Outputs, inputs: int, shard: MatrixShard = WHOLE) -> Tensor:
        parts = [one if isinstance(one, Tensor) else one.dense(inputs) for one in self._read(outputs, inputs)]
        return joined(self._placement.device, *sharded(parts, shard))

    def _read(self, outputs: Outputs, inputs: int) -> list[Matrix]:
        return [
            picked(read_matrix(self._tensors, self._scheme, layer, total_rows(rows), inputs), rows)
            for layer, rows in outputs.items()
        ]
