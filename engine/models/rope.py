"""The settings of rotary position embeddings (RoPE). `rotations.py` turns them into a table."""

from typing import Annotated, Literal

import msgspec

RopeType = Literal["default", "linear", "llama3", "yarn"]

_Positive = Annotated[float, msgspec.Meta(gt=0)]


class Rope(msgspec.Struct, frozen=True):
    """One layer's RoPE. The fields have the names of config.json's `rope_parameters`."""

    rope_type: RopeType = "default"
    rope_theta: Annotated[float, msgspec.Meta(gt=1)] = 10_000.0
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    factor: _Positive = 1.0
    original_max_position_embeddings: Annotated[int, msgspec.Meta(ge=1)] = 8192
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    attention_factor: _Positive | None = None
    beta_fast: _Positive = 32.0
    beta_slow: _Positive = 1.0
    truncate: bool = True
    mscale_all_dim: None = None

    def turned_channels(self, head_size: int) -> int:
        return int(head_size * self.partial_rotary_factor)
