"""The launches that take tokens through their experts. No size in them depends on the routing."""

from collections.abc import Callable

import torch
import triton
from torch import Tensor

from engine.kernels.layout import Routing
from engine.kernels.triton import experts, tiles
from engine.kernels.triton.matrices import Groups, Matrix

_SPAN = 1024
_FEWEST_BINS = 32  # one for each thread of a warp


def route(logits: Tensor, chosen: int, renormalize: bool) -> Routing:
    tokens, count = logits.shape
    routing = Routing(*(logits.new_empty(tokens, chosen, dtype=one) for one in (torch.int32, torch.float32)))
    experts.route[(tokens,)](
        logits,
        *routing,
        logits.stride(0),
        count,
        triton.next_power_of_2(count),
        chosen,
        renormalize,
        num_warps=1,
    )
    return routing


class GroupedMixture:
    """`gate_ups` and `downs` are stacks of `count` matrices."""

    def __init__(self, gate_ups: Matrix, gate: Callable[[Tensor], Tensor], downs: Matrix, count: int) -> None:
        self._gate_ups = gate_ups
        self._gate = gate
        self._downs = downs
        self._count = count

    def __call__(self, x: Tensor, routing: Routing) -> Tensor:
        (tokens, width), chosen = x.shape, routing.experts.shape[1]
        groups = self._grouped(routing.experts.contiguous())
        results = self._downs(self._gate(self._gate_ups(x, groups)), groups)
        output = torch.empty_like(x)
        experts.add_up_pairs[(tokens, triton.cdiv(width, _SPAN))](
            output, results, routing.weights.contiguous(), width, chosen, _SPAN
        )
        return output

    def _grouped(self, chosen: Tensor) -> Groups:
        pairs = chosen.numel()
        if len(chosen) == 1:  # its experts all differ, so there is nothing to group
            return Groups(chosen, None, tiles.SMALLEST_DOT, pairs)
        # Twice the mean, so that most experts fit one tile and their weights are read once.
        height = min(tiles.height(2 * pairs // self._count), self._gate_ups.tallest, self._downs.tallest)
        most_tiles = (pairs + min(pairs, self._count) * (height - 1)) // height
        members = chosen.new_full((most_tiles * height,), -1)
        bins = max(triton.next_power_of_2(self._count + 1), _FEWEST_BINS)
        experts.group_pairs[(self._count,)](members, chosen, pairs, bins, height, _SPAN, num_warps=8)
        return Groups(chosen, members, height, most_tiles)
