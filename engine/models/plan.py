"""What a model is made of, free of torch. A family turns its config into a plan, and `Decoder` builds it."""

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

CacheKind = Literal["full", "window", "state"]
"""What a layer remembers: every token's KV, that of the latest tokens, or one running state."""

RopeType = Literal["default", "linear", "llama3", "yarn"]

_INT4_BYTES = 0.55  # with its scales and zeros
_Positive = Annotated[float, msgspec.Meta(gt=0)]


class Rope(msgspec.Struct, frozen=True):
    """With config.json's names."""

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


@dataclass(frozen=True, kw_only=True)
class Attention:
    """If it `is_gated`, each head's query is followed by as many gates for its result."""

    heads: int
    kv_heads: int
    head_size: int
    rope: Rope
    scale: float
    window: int | None = None
    has_bias: bool = False
    has_output_bias: bool = False
    has_head_norms: bool = False
    is_gated: bool = False

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.head_size % 2 or (turned := self.rope.turned_channels(self.head_size)) % 2 or not turned:
            raise ValueError("head_dim, and the part of it that RoPE turns, must be even and not 0")

    @property
    def cache(self) -> CacheKind:
        return "window" if self.window else "full"

    @property
    def rows(self) -> int:
        return ((2 + self.is_gated) * self.heads + 2 * self.kv_heads) * self.head_size


@dataclass(frozen=True, kw_only=True)
class DeltaNet:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")

    @property
    def cache(self) -> CacheKind:
        return "state"

    @property
    def values(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.values

    @property
    def rows(self) -> int:
        return self.channels + 2 * self.values + 2 * self.value_heads

    @property
    def state_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of the convolution's history, and of the recurrence's matrices."""
        return (self.taps - 1, self.channels), (self.value_heads, self.key_size, self.value_size)


@dataclass(frozen=True)
class Mlp:
    inner: int
    activation: Literal["silu", "gelu"] = "silu"
    has_bias: bool = False

    @property
    def rows(self) -> int:
        return 3 * self.inner

    active_rows = rows


@dataclass(frozen=True, kw_only=True)
class Experts:
    """`matrices` are what the checkpoint calls an expert's gate, up and down."""

    count: int
    chosen: int
    inner: int
    renormalizes: bool = True
    module: str = "mlp"
    matrices: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    def __post_init__(self) -> None:
        if self.chosen > self.count:
            raise ValueError("num_experts_per_tok is more than the number of experts")

    @property
    def rows(self) -> int:
        return self.count * (3 * self.inner + 1)

    @property
    def active_rows(self) -> int:
        return self.chosen * 3 * self.inner + self.count


@dataclass(frozen=True)
class Layer:
    """If it `norms_results`, each block has a norm after it as well as before."""

    mixer: Attention | DeltaNet
    feed_forward: Mlp | Experts
    norms_results: bool = False


@dataclass(frozen=True, kw_only=True)
class ModelPlan:
    """Blocks count their matrices in `rows` of `hidden_size`. `norm_offset` is added to norms' weights."""

    vocab_size: int
    hidden_size: int
    layers: tuple[Layer, ...]
    positions: int
    dtype: str
    ties_head: bool
    norm_epsilon: float
    norm_offset: float = 0
    embedding_scale: float = 1

    def weight_bytes(self, quantization: str, float_bytes: int) -> int:
        """With the embedding table, and a head that is never narrower than int8."""
        table = self.vocab_size * self.hidden_size
        layers = self.hidden_size * sum(one.mixer.rows + one.feed_forward.rows for one in self.layers)
        if quantization == "none":
            return (layers + table * (2 - self.ties_head)) * float_bytes
        return int(layers * (_INT4_BYTES if quantization == "int4" else 1)) + table * (float_bytes + 1)

    @property
    def active_weights(self) -> int:
        """Those that each token is multiplied by."""
        rows = sum(one.mixer.rows + one.feed_forward.active_rows for one in self.layers)
        return self.hidden_size * (rows + self.vocab_size)

    @property
    def unshared_weights(self) -> float:
        """The share of the active weights that a second token in a step is likely to add to those read."""
        experts = (one.feed_forward for one in self.layers if isinstance(one.feed_forward, Experts))
        rows = sum(one.active_rows * (1 - one.chosen / one.count) for one in experts)
        return self.hidden_size * rows / self.active_weights

    @property
    def cache_kinds(self) -> list[CacheKind]:
        """Every model has "full", if only to count its tokens in, and for a draft model."""
        return list(dict.fromkeys(["full", *(layer.mixer.cache for layer in self.layers)]))

    @property
    def window(self) -> int:
        """That of its layers which have one, or 0."""
        return max((one.mixer.window or 0) if isinstance(one.mixer, Attention) else 0 for one in self.layers)
