"""The text models of Qwen2.5-VL and Qwen3-VL: Qwen2 and Qwen3 with M-RoPE, and with defaults of their own."""

from typing import Annotated, ClassVar, Literal

import msgspec

from saltgate.engine.models.config import Count, Json
from saltgate.engine.models.families.qwen import Qwen2, Qwen3, Qwen3Moe


class Qwen25Vl(Qwen2, frozen=True, kw_only=True):
    usual_rope: ClassVar[Json] = {"rope_theta": 1e6, "mrope_section": (16, 24, 24)}

    num_key_value_heads: Count | None = 8
    rms_norm_eps: Annotated[float, msgspec.Meta(ge=0)] = 1e-5
    max_window_layers: int = 80


class Qwen3Vl(Qwen3, frozen=True, kw_only=True):
    usual_rope: ClassVar[Json] = {"rope_theta": 5e5, "mrope_section": (24, 20, 20), "mrope_interleaved": True}

    num_key_value_heads: Count | None = 32
    max_position_embeddings: Count = 128_000
    use_sliding_window: Literal[False] = False


class Qwen3VlMoe(Qwen3Moe, frozen=True, kw_only=True):
    usual_rope: ClassVar[Json] = Qwen3Vl.usual_rope

    num_key_value_heads: Count | None = 16
    max_position_embeddings: Count = 128_000
    use_sliding_window: Literal[False] = False
    num_experts: Count = 60
    num_experts_per_tok: Count = 4
    moe_intermediate_size: Count = 1408
    norm_topk_prob: Literal[True] = True
