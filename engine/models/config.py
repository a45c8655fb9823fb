"""What the families' config.json have in common. A subclass adds its own keys, and says what its layers are.

A field's type lists the values that are supported, so any other is refused by name.
"""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, get_args

import msgspec

from saltgate.engine.models.layers.attention import Attention
from saltgate.engine.models.layers.layer import Layer
from saltgate.engine.models.layers.mlp import Mlp
from saltgate.engine.models.plan import ModelPlan
from saltgate.engine.models.prediction import PredictionLayer
from saltgate.engine.models.rope import Rope, RopeType

Count = Annotated[int, msgspec.Meta(ge=1)]
CountOrZero = Annotated[int, msgspec.Meta(ge=0)]
LayerCount = Annotated[int, msgspec.Meta(ge=1, le=1024)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
Json = dict[str, Any]


class DecoderConfig(msgspec.Struct, frozen=True, kw_only=True):
    """A model's config.json. Defaults are those of `transformers`, which leaves some out when it writes."""

    usual_rope: ClassVar[Json] = {}

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: LayerCount
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 32_768
    hidden_act: Literal["silu"] = "silu"
    rms_norm_eps: Annotated[float, msgspec.Meta(ge=0)] = 1e-6
    tie_word_embeddings: bool = False
    rope_parameters: Rope
    is_causal: Literal[True] = True
    dtype: str = "float32"

    @classmethod
    def normalized(cls, given: Json) -> Json:
        """The config with today's keys. Before transformers 5, the same settings were spread over others."""
        older = {name: given.get(name) for name in ("rope_theta", "partial_rotary_factor")}
        sources = cls.usual_rope, older, given.get("rope_parameters"), given.get("rope_scaling")
        rope = rope_from(given, *sources)
        return {"dtype": given.get("torch_dtype", "float32"), **given, "rope_parameters": rope}

    def layer(self, index: int) -> Layer:
        return Layer(self.attention(index), Mlp(self.intermediate_size))

    def attention(self, index: int) -> Attention:
        size = self.head_dim or self.hidden_size // self.num_attention_heads
        return Attention(
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_size=size,
            rope=self.rope_parameters,
            scale=max(size, 1) ** -0.5,
        )

    def prediction(self) -> PredictionLayer | None:
        return None

    def plan(self) -> ModelPlan:
        """The model that this config describes. Raises `ValueError` if the settings do not go together."""
        rope, positions = self.rope_parameters, self.max_position_embeddings
        if rope.rope_type == "yarn":  # users add it to a config, and leave the rest as it was
            positions = max(positions, int(rope.original_max_position_embeddings * rope.factor))
        return ModelPlan(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            layers=tuple(map(self.layer, range(self.num_hidden_layers))),
            positions=positions,
            dtype=self.dtype,
            ties_head=self.tie_word_embeddings,
            norm_epsilon=self.rms_norm_eps,
            prediction=self.prediction(),
        )

    def is_of_type(self, index: int, wanted: str, listed: Sequence[str] | None, *, otherwise: bool) -> bool:
        if listed is None:
            return otherwise
        if len(listed) != self.num_hidden_layers:
            raise ValueError("layer_types must have an entry for each of num_hidden_layers")
        return listed[index] == wanted


def rope_from(config: Json, *sources: object) -> Json:
    """Merges RoPE settings, of which a later source outranks an earlier one."""
    rope: Json = {}
    for source in (one for one in sources if one is not None):
        if not isinstance(source, dict):
            raise ValueError("rope_parameters and rope_scaling must be objects")
        named = {"rope_type": source.get("type"), **source}
        rope |= {name: value for name, value in named.items() if value is not None}
    if rope.get("rope_type") == "mrope":  # Qwen2.5-VL's name for the default one with an mrope_section
        rope["rope_type"] = "default"
    if (kind := rope.get("rope_type", "default")) not in get_args(RopeType):
        raise ValueError(f"its RoPE is of type {kind!r}, and not one of {', '.join(get_args(RopeType))}")
    if kind not in ("default", "proportional") and "factor" not in rope:
        raise ValueError(f"RoPE of type {kind!r} has no factor")
    if original := config.get("original_max_position_embeddings"):  # which outranks all, as in transformers
        rope["original_max_position_embeddings"] = original
    elif positions := config.get("max_position_embeddings"):
        rope.setdefault("original_max_position_embeddings", positions)
    return rope
