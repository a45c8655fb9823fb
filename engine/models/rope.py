"""The settings of rotary position embeddings (RoPE). `rotations.py` turns them into a table."""

import math
from typing import Annotated, Literal, NamedTuple

import msgspec

RopeType = Literal["default", "linear", "llama3", "yarn", "proportional"]

_Positive = Annotated[float, msgspec.Meta(gt=0)]
_Pairs = Annotated[int, msgspec.Meta(ge=0, le=4096)]


class QueryGrowth(NamedTuple):
    """Llama 4's scaling: a query is multiplied by 1 + `rate` * ln(1 + the whole `period`s before it)."""

    rate: float
    period: int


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
    mscale: Annotated[float, msgspec.Meta(ge=0)] = 0.0
    mscale_all_dim: Annotated[float, msgspec.Meta(ge=0)] = 0.0
    mrope_section: tuple[_Pairs, _Pairs, _Pairs] | None = None
    mrope_interleaved: bool = False

    @property
    def magnitude(self) -> float:
        """What the turned channels of queries and of keys are multiplied by."""
        if self.rope_type != "yarn":
            return 1
        if self.attention_factor:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self._yarn_magnitude(self.mscale) / self.magnitude_of_all
        return self._yarn_magnitude(1)

    @property
    def magnitude_of_all(self) -> float:
        """What latent attention multiplies all channels of queries and of keys by, besides."""
        return 1 if self.rope_type == "default" else self._yarn_magnitude(self.mscale_all_dim)

    def turned_channels(self, head_size: int) -> int:
        """Proportional RoPE pairs up the whole head, and turns the pairs past its part by no angle."""
        return head_size if self.rope_type == "proportional" else int(head_size * self.partial_rotary_factor)

    def axes(self, head_size: int) -> list[int]:
        """What each pair of turned channels follows in an image: 0 for time, 1 the row, 2 the column.

        This is Qwen's M-RoPE. In text the three are equal, which makes it the ordinary RoPE.
        """
        pairs = self.turned_channels(head_size) // 2
        counts = self.mrope_section or (pairs, 0, 0)
        if self.mrope_interleaved:
            return [pair % 3 if pair // 3 < counts[pair % 3] else 0 for pair in range(pairs)]
        if sum(counts) != pairs:
            raise ValueError(f"mrope_section must add up to {pairs}, the pairs of channels that RoPE turns")
        return [axis for axis, count in enumerate(counts) for _ in range(count)]

    def _yarn_magnitude(self, mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(self.factor, 1))
