"""The parts of a checkpoint's config.json that shape a Llama model."""

from typing import Annotated, Any, Literal, Self

import msgspec

from engine.checkpoint import Checkpoint
from engine.errors import ModelError

Count = Annotated[int, msgspec.Meta(ge=1)]


class RopeConfig(msgspec.Struct, frozen=True):
    rope_type: Literal["default", "linear", "llama3"] = "default"
    rope_theta: float = 10_000.0
    partial_rotary_factor: Annotated[float, msgspec.Meta(ge=1, le=1)] = 1.0
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192


class LlamaConfig(msgspec.Struct, frozen=True, kw_only=True):
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    hidden_act: Literal["silu"] = "silu"
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    rope_parameters: RopeConfig
    dtype: str = "float32"

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def weight_count(self) -> int:
        """Those that each token is multiplied by."""
        attention = 2 * (self.num_attention_heads + self.kv_heads) * self.head_size
        return self.hidden_size * (
            self.num_hidden_layers * (attention + 3 * self.intermediate_size) + self.vocab_size
        )

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> Self:
        given = {
            name: value for name, value in checkpoint.read_json("config.json").items() if value is not None
        }
        if (model_type := given.get("model_type")) != "llama":
            raise ModelError(f"model_type {model_type!r} is not supported; Saltgate runs 'llama' models")
        try:
            return msgspec.convert(_in_current_spelling(given), cls)
        except msgspec.ValidationError as error:
            raise ModelError(f"config.json in {checkpoint.folder} is not supported: {error}") from error


def _in_current_spelling(given: dict[str, Any]) -> dict[str, Any]:
    """Checkpoints written before transformers 5 spread the same settings over other keys."""
    rope: dict[str, Any] = {
        name: given[name] for name in ("rope_theta", "partial_rotary_factor") if name in given
    }
    rope |= given.get("rope_scaling", {}) | given.get("rope_parameters", {})
    if "type" in rope:
        rope.setdefault("rope_type", rope["type"])
    return {"dtype": given.get("torch_dtype", "float32"), **given, "rope_parameters": rope}
