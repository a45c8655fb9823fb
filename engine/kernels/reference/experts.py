"""The definitions of routing, and of the gate that only experts have."""

import torch
from torch import Tensor

from saltgate.engine.kernels.activations import ClampedSwiglu
from saltgate.engine.kernels.layout import LEAST_TOTAL_SCORE, Routing, RoutingRule


def route(logits: Tensor, rule: RoutingRule) -> Routing:
    scores = logits.float().sigmoid() if rule.scores == "sigmoid" else logits.float().softmax(-1)
    preferences = scores if rule.corrections is None else scores + rule.corrections
    if rule.groups > 1:
        preferences = _within_best_groups(preferences, rule)
    experts = _highest(preferences, rule.chosen)
    weights = scores.gather(1, experts)
    if rule.renormalizes:
        weights /= weights.sum(-1, keepdim=True) + LEAST_TOTAL_SCORE
    return Routing(experts.int(), weights if rule.scales is None else weights * rule.scales[experts])


def clamped_swiglu(gate_up: Tensor, activation: ClampedSwiglu) -> Tensor:
    (gates, values), (alpha, limit) = gate_up.float().chunk(2, dim=-1), activation
    gates = gates.clamp(max=limit)
    return (gates * (alpha * gates).sigmoid() * (values.clamp(-limit, limit) + 1)).to(gate_up.dtype)


def _within_best_groups(preferences: Tensor, rule: RoutingRule) -> Tensor:
    groups = preferences.view(len(preferences), rule.groups, -1)
    best = _highest(groups.topk(2).values.sum(-1), rule.chosen_groups)
    is_left_out = torch.ones_like(groups[..., 0], dtype=torch.bool).scatter_(1, best, value=False)
    return groups.masked_fill(is_left_out[..., None], -torch.inf).flatten(1)


def _highest(values: Tensor, count: int) -> Tensor:
    return values.argsort(dim=-1, descending=True, stable=True)[:, :count]
