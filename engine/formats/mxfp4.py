"""The MXFP4 format: E2M1 numbers, with a power of two for each 32 columns of a row. It is only read."""

from typing import NamedTuple

import torch
from torch import Tensor

from saltgate.engine.formats.sizes import MXFP4_GROUP

_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # by a number's low three bits; the fourth is its sign


class Mxfp4Groups(NamedTuple):
    values: Tensor  # uint8 [rows, columns padded to whole groups / 2]; the even column has the low bits
    exponents: Tensor  # uint8 [rows, groups], in E8M0

    def codes(self) -> Tensor:
        """The unpacked numbers' bits, as [rows, groups, group]."""
        return torch.stack([self.values & 15, self.values >> 4], -1).view(len(self.values), -1, MXFP4_GROUP)

    def dense(self, columns: int) -> Tensor:
        magnitudes = torch.tensor(_MAGNITUDES, device=self.values.device)
        numbers = torch.cat([magnitudes, -magnitudes])[self.codes().int()]
        return (numbers * from_e8m0(self.exponents)[..., None]).flatten(1)[:, :columns]


def from_e8m0(exponents: Tensor) -> Tensor:
    """The powers of two in float32 that bytes with a bias of 127 stand for."""
    return exponents.view(torch.float8_e8m0fnu).float()
