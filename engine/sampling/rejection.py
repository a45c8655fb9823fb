"""The standard rejection sampler, which gives tokens the model's distribution whatever was drafted.

A draft that was not drawn is certain under its own distribution. For that, the rule comes to drawing from the
model as usual and keeping the draft if it is the same, so it needs none of this.
"""

import torch
from torch import Tensor

from saltgate.engine.scheduler.sequence import DraftToken


def rejection_weights(draft: DraftToken, wanted: Tensor, noise: float) -> Tensor:
    """The weights to draw from: the draft alone if accepted, or else what the drafter gave too little of."""
    assert draft.probabilities is not None
    lacking = (wanted - draft.probabilities).clamp(min=0)
    if noise * draft.probabilities[draft.token_id] < wanted[draft.token_id]:
        alone = torch.zeros_like(wanted)
        alone[draft.token_id] = 1
        return alone
    return lacking if lacking.any() else wanted  # they differ only by rounding
