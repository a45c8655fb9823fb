"""The launches that route a step's tokens and take them through their experts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import triton
from torch import Tensor

from saltgate.engine.kernels.activations import ClampedSwiglu, ExpertActivation
from saltgate.engine.kernels.layout import LEAST_TOTAL_SCORE, Routing, RoutingRule, WeightMemory
from saltgate.engine.kernels.reference.kernels import Product, apart_from_bias
from saltgate.engine.kernels.triton import experts, tiles
from saltgate.engine.kernels.triton.matrices import ExpertGroups, Matrix, stacked

_SPAN = 1024
_FEWEST_BINS = 32  # one for each thread of a warp


def route(logits: Tensor, rule: RoutingRule) -> Routing:
    tokens, size = len(logits), logits.shape[1] // rule.groups
    shape = tokens, rule.chosen
    routing = Routing(*(logits.new_empty(shape, dtype=one) for one in (torch.int32, torch.float32)))
    experts.route[(tokens,)](
        logits,
        rule.corrections,
        rule.scales,
        *routing,
        STRIDE=logits.stride(0),
        GROUPS=rule.groups,
        PADDED_GROUPS=triton.next_power_of_2(rule.groups),
        GROUP_SIZE=size,
        PADDED_GROUP_SIZE=triton.next_power_of_2(size),
        CHOSEN_GROUPS=rule.chosen_groups,
        CHOSEN=rule.chosen,
        SCORES=rule.scores,
        LEAST_TOTAL=LEAST_TOTAL_SCORE if rule.renormalizes else None,
        num_warps=1,
    )
    return routing


def count_experts(routing: Routing, counters: Tensor) -> None:
    chosen, count = routing.experts.contiguous(), len(counters)
    experts.count_experts[(1,)](counters, chosen, chosen.numel(), count, _bins(count), _SPAN, num_warps=8)


def _bins(count: int) -> int:
    return max(int(triton.next_power_of_2(count + 1)), _FEWEST_BINS)


def add_gated(total: Tensor, x: Tensor, logits: Tensor | None) -> Tensor:
    rows, width = total.shape
    experts.add_gated[(rows, triton.cdiv(width, _SPAN))](total, x, logits, width, _SPAN)
    return total


class Stack(NamedTuple):
    """One matrix of every expert."""

    matrices: Matrix
    biases: Tensor | None  # [experts, outputs]

    @classmethod
    def of(cls, products: Sequence[Product], processors: int, memory: WeightMemory | None) -> Self | None:
        """`products` stacked, or `None` unless they are of one format and shape, and all or none biased."""
        parts = [apart_from_bias(one) for one in products]
        biases = [bias for _, bias in parts if bias is not None]
        if 0 < len(biases) < len(parts):
            return None
        if not (matrices := stacked([one for one, _ in parts], processors, memory)):
            return None
        return cls(matrices, torch.stack(biases) if biases else None)


@dataclass(frozen=True)
class GroupedMixture:
    """A mixture of `count` experts with stacked matrices. No size in its launches depends on the routing."""

    gate_ups: Stack
    activation: ExpertActivation
    downs: Stack
    count: int

    def __call__(self, x: Tensor, routing: Routing) -> Tensor:
        (tokens, width), chosen = x.shape, routing.experts.contiguous()
        groups = self._grouped(chosen)
        results = self.downs.matrices(self._gated(self.gate_ups.matrices(x, groups), chosen), groups)
        output, weights = torch.empty_like(x), routing.weights.contiguous()
        experts.add_up_pairs[(tokens, triton.cdiv(width, _SPAN))](
            output, results, weights, chosen, self.downs.biases, width, chosen.shape[1], _SPAN
        )
        return output

    def _gated(self, gate_up: Tensor, chosen: Tensor) -> Tensor:
        pairs, inner, activation = len(gate_up), gate_up.shape[1] // 2, self.activation
        gating = (None, *activation) if isinstance(activation, ClampedSwiglu) else (activation, None, None)
        output = gate_up.new_empty(pairs, inner)
        experts.gate_pairs[(pairs, triton.cdiv(inner, _SPAN))](
            output, gate_up, chosen, self.gate_ups.biases, inner, _SPAN, *gating
        )
        return output

    def _grouped(self, chosen: Tensor) -> ExpertGroups:
        pairs = chosen.numel()
        if len(chosen) == 1:  # its experts all differ, so there is nothing to group
            return ExpertGroups(chosen, None, tiles.SMALLEST_DOT, pairs)
        # Tiles are chosen for a power of two of tokens, so that the steps at start compile every kind.
        most_pairs = triton.next_power_of_2(len(chosen)) * chosen.shape[1]
        tallest = min(self.gate_ups.matrices.tallest, self.downs.matrices.tallest)
        # Twice the mean, so that most experts fit one tile and their weights are read once.
        height = min(tiles.height(2 * most_pairs // self.count), tallest)
        most_tiles = (most_pairs + min(most_pairs, self.count) * (height - 1)) // height
        members = chosen.new_full((most_tiles * height,), -1)
        bins = _bins(self.count)
        experts.group_pairs[(self.count,)](members, chosen, pairs, bins, height, _SPAN, num_warps=8)
        return ExpertGroups(chosen, members, height, most_tiles)
