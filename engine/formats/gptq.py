"""Rounds weights to int4 so that their product with given inputs changes least.

This is GPTQ (Frantar et al., 2022): columns are rounded one at a time, and each one's error is made up for
in those still to come, as far as their inputs go together. The columns with the largest inputs go first.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from saltgate.engine.formats.int4 import GROUP, Int4Groups, grid_between, in_groups, nearest_levels, packed
from saltgate.engine.formats.rows import in_runs_of_rows

_DAMPING = 0.05  # of the mean input's energy; it keeps a small sample from being fitted too closely
_CLIPPINGS = (1.0, 0.95, 0.9, 0.85, 0.8)  # shares of a group's range that its levels may span
_COLUMNS_AT_ONCE = 64


def to_calibrated_int4(matrix: Tensor, inputs: Tensor) -> Int4Groups:
    weights = in_groups(matrix).flatten(1)
    moments = _second_moments(inputs, weights.shape[1])
    energies = moments.diagonal()
    scales, zeros = in_runs_of_rows(partial(_best_grids, energies.view(-1, GROUP)), weights)
    order = energies.argsort(descending=True)
    columns = weights.T[order]
    _round_in_turn(columns, scales.T, zeros.T, (order // GROUP).tolist(), _spreads(moments[order][:, order]))
    return Int4Groups(packed(columns[order.argsort()].T), scales.half(), zeros.to(torch.uint8))


def _second_moments(inputs: Tensor, columns: int) -> Tensor:
    rows = functional.normalize(inputs.float())  # or a few tokens with huge activations would decide it all
    padding = columns - rows.shape[1]
    moments = functional.pad(rows.T @ rows, (0, padding, 0, padding))
    moments.diagonal().add_(moments.diagonal().mean().clamp(min=1e-6) * _DAMPING)
    return moments


def _best_grids(energies: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    groups = in_groups(rows)
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    grids = [grid_between(low * share, high * share) for share in _CLIPPINGS]
    rounded = (nearest_levels(groups, scale, zero).sub_(zero).mul_(scale) for scale, zero in grids)
    errors = [one.sub_(groups).square_().mul_(energies).sum(-1) for one in rounded]
    best = torch.stack(errors, -1).argmin(-1, keepdim=True)
    scales, zeros = (torch.cat(tried, -1).gather(-1, best)[..., 0] for tried in zip(*grids, strict=True))
    return scales, zeros


def _spreads(moments: Tensor) -> Tensor:
    """Row i says how much of column i's error each later column takes on."""
    # The upper Cholesky factor of the inverse, without forming the inverse.
    factor = torch.linalg.cholesky(moments.flip(0, 1)).flip(0, 1)
    identity = torch.eye(len(factor), device=factor.device)
    inverse: Tensor = torch.linalg.solve_triangular(factor, identity, upper=True)
    return inverse / inverse.diagonal()[:, None]


def _round_in_turn(
    columns: Tensor, scales: Tensor, zeros: Tensor, groups: list[int], spreads: Tensor
) -> None:
    """Overwrites each of `columns` with its levels."""
    grids = list(zip(scales.contiguous(), zeros.contiguous(), strict=True))
    errors = columns.new_empty(_COLUMNS_AT_ONCE, columns.shape[1])
    for start in range(0, len(columns), _COLUMNS_AT_ONCE):
        stop = start + _COLUMNS_AT_ONCE
        for done, at in enumerate(range(start, stop)):
            column = torch.addmv(columns[at], errors[:done].T, spreads[start:at, at], alpha=-1)
            scale, zero = grids[groups[at]]
            columns[at] = levels = nearest_levels(column, scale, zero)
            torch.addcmul(column, zero - levels, scale, out=errors[done])
        columns[stop:].addmm_(spreads[start:stop, stop:].T, errors, alpha=-1)
