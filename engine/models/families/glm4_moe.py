"""GLM-4.5 to 4.7, and Air: attention that turns half of each head, and DeepSeek V3's experts."""

from dataclasses import replace
from typing import Annotated, ClassVar

import msgspec

from saltgate.engine.models.config import Count, CountOrZero, Json, Positive
from saltgate.engine.models.grouped_experts import GroupedExpertsConfig
from saltgate.engine.models.layers.attention import Attention


class Glm4Moe(GroupedExpertsConfig, frozen=True, kw_only=True):
    usual_rope: ClassVar[Json] = {"partial_rotary_factor": 0.5}

    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131_072
    rms_norm_eps: Annotated[float, msgspec.Meta(ge=0)] = 1e-5
    attention_bias: bool = False
    use_qk_norm: bool = False
    first_k_dense_replace: CountOrZero = 1
    moe_intermediate_size: Count = 1408
    n_routed_experts: Count = 128
    n_group: Count = 1
    topk_group: Count = 1
    routed_scaling_factor: Positive = 1

    def attention(self, index: int) -> Attention:
        return replace(
            super().attention(index), has_bias=self.attention_bias, has_head_norms=self.use_qk_norm
        )
