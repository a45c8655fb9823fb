"""Ministral 3: Mistral's layers, whose queries grow with the position."""

from dataclasses import replace
from typing import Annotated

import msgspec

from saltgate.engine.models.config import Count, Json, Positive
from saltgate.engine.models.families.mistral import Mistral
from saltgate.engine.models.layers.attention import Attention
from saltgate.engine.models.rope import QueryGrowth

_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16_384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class Ministral3(Mistral, frozen=True, kw_only=True):
    head_dim: Count | None = 128
    max_position_embeddings: Count = 262_144
    rms_norm_eps: Positive = 1e-5
    tie_word_embeddings: bool = True  # the default of `mistral3`, within which it is published
    sliding_window: Count | None = None
    llama_4_scaling_beta: Annotated[float, msgspec.Meta(ge=0)]  # from among the settings of RoPE

    @classmethod
    def normalized(cls, given: Json) -> Json:
        config = super().normalized(given if "rope_scaling" in given else {"rope_parameters": _YARN} | given)
        return config | {"llama_4_scaling_beta": config["rope_parameters"].get("llama_4_scaling_beta", 0)}

    def attention(self, index: int) -> Attention:
        growth = QueryGrowth(self.llama_4_scaling_beta, self.rope_parameters.original_max_position_embeddings)
        return replace(super().attention(index), query_growth=growth if growth.rate else None)
