"""The standard rejection sampler, which gives tokens the model's distribution whatever was guessed.

A guess that was not drawn is certain under its own distribution. For that, the rule comes to drawing from the
model as usual and keeping the guess if it is the same, so it needs none of this.
"""

import torch
from torch import Tensor

from engine.scheduler.sequence import Guess


def after_judging(guess: Guess, wanted: Tensor, noise: float) -> Tensor:
    """The weights to draw the token from: the guess alone, or what the drafter gave too little of."""
    assert guess.probabilities is not None
    lacking = (wanted - guess.probabilities).clamp(min=0)
    if noise * guess.probabilities[guess.token_id] < wanted[guess.token_id]:
        alone = torch.zeros_like(wanted)
        alone[guess.token_id] = 1
        return alone
    return lacking if lacking.any() else wanted  # they differ only by rounding
