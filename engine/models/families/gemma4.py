"""Gemma 4's text model, in all its sizes."""

from dataclasses import replace
from typing import Literal

import msgspec

from saltgate.engine.models.config import (
    Count,
    CountOrZero,
    DecoderConfig,
    Json,
    LayerCount,
    Positive,
    rope_from,
)
from saltgate.engine.models.layers.attention import Attention, SharedKVAttention
from saltgate.engine.models.layers.experts import ExpertNames, MixtureOfExperts
from saltgate.engine.models.layers.gemma4 import (
    Gemma4ExpertLayer,
    Gemma4Layer,
    KeyAsValueAttention,
    NormedValueAttention,
)
from saltgate.engine.models.layers.layer import Layer
from saltgate.engine.models.layers.layer_embeddings import EmbeddingGate, LayerEmbeddings
from saltgate.engine.models.layers.mlp import Mlp
from saltgate.engine.models.layers.router import Router
from saltgate.engine.models.plan import ModelPlan
from saltgate.engine.models.rope import Rope

_FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
_ROUTER = Router(name="router.proj", norm="router.scale", expert_scales="router.per_expert_scale")


class _Heads(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a layer has in place of the model's settings."""

    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class Gemma4(DecoderConfig, frozen=True, kw_only=True):
    vocab_size: Count = 262_144
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: LayerCount = 30
    num_attention_heads: Count = 8
    num_key_value_heads: Count = 4
    head_dim: Count = 256
    max_position_embeddings: Count = 131_072
    tie_word_embeddings: bool = True
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    attention_bias: bool = False
    sliding_window: Count = 512
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    window_rope_parameters: Rope
    rope_scaling: None = None  # it would not say which type of layer it is for
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[str, _Heads] | None = None  # the two above, as transformers now writes them
    attention_k_eq_v: bool = False
    num_kv_shared_layers: CountOrZero = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: CountOrZero = 256
    vocab_size_per_layer_input: CountOrZero = 262_144
    enable_moe_block: bool = False
    num_experts: Count | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Count | None = None
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: Literal["vision"] | None = None

    @classmethod
    def normalized(cls, given: Json) -> Json:
        """The config with a RoPE for each type of layer."""
        by_type = msgspec.convert(given.get("rope_parameters", {}), dict[str, Json])
        return super().normalized(given | {"rope_parameters": None}) | {
            "rope_parameters": rope_from(given, by_type.get("full_attention", _FULL_ROPE)),
            "window_rope_parameters": rope_from(given, by_type.get("sliding_attention")),
            "hidden_act": "silu",  # nothing reads it
        }

    def layer(self, index: int) -> Layer:
        is_wide = self.use_double_wide_mlp and index >= self._caching_layers
        attention, dense = self.attention(index), Mlp(self.intermediate_size * (1 + is_wide), "gelu")
        gate = EmbeddingGate(size) if (size := self.hidden_size_per_layer_input) else None
        if not self.enable_moe_block:
            return Gemma4Layer(attention, dense, gate)
        count, chosen, inner = self.num_experts, self.top_k_experts, self.moe_intermediate_size
        if not (count and chosen and inner):
            raise ValueError("enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size")
        names = ExpertNames(module="experts")
        experts = MixtureOfExperts(
            count=count, chosen=chosen, inner=inner, router=_ROUTER, activation="gelu", names=names
        )
        return Gemma4ExpertLayer(attention, experts, gate, dense)

    def attention(self, index: int) -> Attention:
        if index < self._caching_layers:
            is_key_value = self.attention_k_eq_v and not self._slides(index)
            return (KeyAsValueAttention if is_key_value else NormedValueAttention)(**self._settings(index))
        settings = self._settings(index)
        sources = [one for one in range(self._caching_layers) if self._slides(one) == self._slides(index)]
        if not sources or self._settings(sources[-1]) != settings:
            raise ValueError(f"num_kv_shared_layers leaves layer {index} none like it whose keys it can read")
        return SharedKVAttention(**settings, layers_back=index - sources[-1])

    def plan(self) -> ModelPlan:
        size = self.hidden_size_per_layer_input
        if size and self.vocab_size_per_layer_input != self.vocab_size:
            raise ValueError("vocab_size_per_layer_input must be vocab_size")
        return replace(
            super().plan(),
            embedding_scale=self.hidden_size**0.5,
            layer_embeddings=LayerEmbeddings(self.num_hidden_layers, size) if size else None,
            logit_cap=self.final_logit_softcapping,
            overflows_float16=True,
        )

    @property
    def _caching_layers(self) -> int:
        return self.num_hidden_layers - self.num_kv_shared_layers

    def _slides(self, index: int) -> bool:
        slides = self.is_of_type(index, "sliding_attention", self.layer_types, otherwise=(index + 1) % 6 > 0)
        return slides and index < self.num_hidden_layers - 1

    def _settings(self, index: int) -> Json:
        slides, own = self._slides(index), self._heads(index)
        return {
            "heads": self.num_attention_heads,
            "kv_heads": own.num_key_value_heads or self.num_key_value_heads,
            "head_size": own.head_dim or self.head_dim,
            "rope": self.window_rope_parameters if slides else self.rope_parameters,
            "window": self.sliding_window if slides else None,
            "scale": 1.0,
            "has_bias": self.attention_bias,
            "has_output_bias": self.attention_bias,
            "has_head_norms": True,
        }

    def _heads(self, index: int) -> _Heads:
        if self.per_layer_config is not None:
            return {int(at): own for at, own in self.per_layer_config.items()}.get(index, _Heads())
        if self._slides(index):
            return _Heads()
        return _Heads(
            self.global_head_dim, self.num_global_key_value_heads if self.attention_k_eq_v else None
        )


class Gemma4Unified(Gemma4, frozen=True, kw_only=True):
    max_position_embeddings: Count = 262_144
    sliding_window: Count = 1024
    hidden_size_per_layer_input: Literal[0] = 0
    enable_moe_block: Literal[False] = False
