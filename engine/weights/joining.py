"""Joins the matrices of several layers into one product, in the formats that they were published in."""

from functools import partial
from typing import cast

import torch
from torch import Tensor

from saltgate.engine.devices.placement import Placement
from saltgate.engine.formats.fp8 import Fp8Blocks, Fp8Rows
from saltgate.engine.formats.int4 import Int4Groups
from saltgate.engine.formats.mxfp4 import Mxfp4Groups
from saltgate.engine.kernels.reference.kernels import Product
from saltgate.engine.weights.published import Matrix


def joined(device: torch.device, *parts: Tensor) -> Tensor:
    """The parts concatenated, as a copy on the device."""
    return torch.cat([part.to(device) for part in parts])


def as_published(parts: list[Matrix], placement: Placement) -> Product:
    """The product whose outputs are those of the `parts`, side by side. No weight is rounded again."""
    first, kernels, join = parts[0], placement.kernels, partial(joined, placement.device)
    if not all(_can_join(first, part) for part in parts):
        apart = [as_published([part], placement) for part in parts]
        return lambda x: torch.cat([product(x) for product in apart], dim=1)
    if isinstance(first, Tensor):  # its publisher left it as it was
        return kernels.dense_product(join(*cast(list[Tensor], parts)).to(placement.dtype))
    if isinstance(first, Fp8Rows):
        return kernels.fp8_product(Fp8Rows(*map(join, *parts)))
    if isinstance(first, Fp8Blocks):
        values, scales = map(join, *(part[:2] for part in parts))
        return kernels.block_fp8_product(Fp8Blocks(values, scales, first.group))
    if isinstance(first, Mxfp4Groups):
        return kernels.mxfp4_product(Mxfp4Groups(*map(join, *parts)))
    product = kernels.int4_product(Int4Groups(*map(join, *(part[:3] for part in parts))))
    if first.order is None:
        return product
    return partial(_reordered, product, first.order.to(placement.device))


def _can_join(one: Matrix, other: Matrix) -> bool:
    if isinstance(one, Fp8Blocks) and isinstance(other, Fp8Blocks):
        return one.group == other.group
    if not (isinstance(one, Int4Groups) and isinstance(other, Int4Groups)):
        return type(one) is type(other)
    if one.order is None or other.order is None:
        return one.group == other.group and one.order is other.order
    return one.group == other.group and one.order.equal(other.order)


def _reordered(product: Product, order: Tensor, x: Tensor) -> Tensor:
    return product(x.index_select(1, order))
