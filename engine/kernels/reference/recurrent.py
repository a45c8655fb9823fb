"""The operations that carry a running state from token to token."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.layout import StateBatch

NORM_EPSILON = 1e-6  # of queries and keys, whatever the model's own is


def convolve(x: Tensor, taps: Tensor, history: Tensor, batch: StateBatch) -> Tensor:
    output, kept = torch.empty_like(x), len(taps) - 1
    for tokens, before, targets in _sequences(history, batch):
        inputs = torch.cat([before, x[tokens].float()])
        output[tokens] = functional.silu((inputs.unfold(0, len(taps), 1) * taps.T).sum(-1))
        for done, target in enumerate(targets, 1):
            if target >= 0:
                history[target] = inputs[done : done + kept]
    return output


def delta_rule(qkv: Tensor, rates: Tensor, decays: Tensor, states: Tensor, batch: StateBatch) -> Tensor:
    _, heads, key_size, value_size = states.shape
    values = qkv[:, -heads * value_size :].float().view(len(qkv), heads, 1, value_size)
    both = qkv[:, : -heads * value_size].float().view(len(qkv), 2, -1, 1, key_size)
    both = both * torch.rsqrt(both.square().sum(-1, keepdim=True) + NORM_EPSILON)
    queries, keys = both.repeat_interleave(heads // both.shape[2], dim=2).unbind(1)
    writing, forgetting = rates.float().chunk(2, dim=1)
    strengths = writing.sigmoid()[..., None, None]
    retained = (decays[0] * functional.softplus(forgetting + decays[1])).exp()[..., None, None]

    output = torch.empty_like(values)
    for tokens, state, targets in _sequences(states, batch):
        for at, target in enumerate(targets, tokens.start):
            state = state * retained[at]
            state += keys[at].mT * (values[at] - keys[at] @ state) * strengths[at]
            output[at] = queries[at] @ state
            if target >= 0:
                states[target] = state
    return output.mul_(key_size**-0.5).flatten(1).to(qkv.dtype)


def _sequences(slots: Tensor, batch: StateBatch) -> Iterator[tuple[slice, Tensor, list[int]]]:
    """Each one's tokens, its state before them, and their targets."""
    targets = batch.targets.tolist()
    for (start, stop), source in zip(
        pairwise(batch.query_starts.tolist()), batch.sources.tolist(), strict=True
    ):
        yield (
            slice(start, stop),
            slots[source] if source >= 0 else torch.zeros_like(slots[0]),
            targets[start:stop],
        )
