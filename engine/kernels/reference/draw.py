"""Temperature, top-k, top-p and min-p, then the draw. Tokens that are equally likely stay or go together."""

import torch
from torch import Tensor

from saltgate.engine.kernels.layout import DrawParams

# Most nuclei lie within this many tokens, which spares sorting the whole vocabulary.
_LIKELY_NUCLEUS = 256


def token_from(logits: Tensor, draw: DrawParams) -> Tensor:
    return token_at(_weights(logits, draw), draw.noise) if draw.temperature else logits.argmax()


def probabilities(logits: Tensor, draw: DrawParams) -> Tensor:
    weights = _weights(logits, draw)
    return weights / weights.sum()


def token_at(weights: Tensor, noise: float) -> Tensor:
    cumulative = weights.cumsum(0, dtype=torch.float64)
    return torch.searchsorted(cumulative, noise * cumulative[-1], right=True).clamp(max=len(weights) - 1)


def _weights(logits: Tensor, draw: DrawParams) -> Tensor:
    weights = ((logits - logits.max()) / draw.temperature).exp()
    if 0 < draw.top_k < len(weights):
        weights *= weights >= weights.topk(int(draw.top_k)).values[-1]
    if draw.top_p < 1:
        weights *= weights >= _edge_of_nucleus(weights, draw.top_p)
    return weights * (weights >= draw.min_p)


def _edge_of_nucleus(weights: Tensor, share: float) -> Tensor:
    wanted = weights.sum() * share
    top = weights.topk(min(_LIKELY_NUCLEUS, len(weights))).values
    if top.sum() < wanted:
        top = weights.sort(descending=True).values
    return top[(top.cumsum(0) < wanted).sum().clamp(max=len(top) - 1)]
