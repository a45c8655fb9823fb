"""How an expert gates its values. It imports no torch, so a model's plan can name one."""

from typing import Literal, NamedTuple


class ClampedSwiglu(NamedTuple):
    """`gate * sigmoid(alpha * gate) * (value + 1)`, with the gate at most `limit` and the value within it."""

    alpha: float
    limit: float


ExpertActivation = Literal["silu", "gelu"] | ClampedSwiglu
