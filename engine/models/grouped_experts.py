"""The config of DeepSeek V3's experts, which Kimi K2 and GLM-4 have too."""

from typing import Literal

from saltgate.engine.models.config import Count, CountOrZero, DecoderConfig, Positive
from saltgate.engine.models.layers.experts import MixtureOfExperts, SharedExpert
from saltgate.engine.models.layers.layer import Layer
from saltgate.engine.models.layers.mlp import Mlp
from saltgate.engine.models.layers.router import Router
from saltgate.engine.models.prediction import PredictionLayer


class GroupedExpertsConfig(DecoderConfig, frozen=True, kw_only=True):
    """Dense layers first, and then routed experts in groups beside shared ones. Defaults are DeepSeek's."""

    first_k_dense_replace: CountOrZero = 3
    moe_layer_freq: Literal[1] = 1
    moe_intermediate_size: Count = 2048
    n_routed_experts: Count = 256
    n_shared_experts: CountOrZero = 1
    num_experts_per_tok: Count = 8
    n_group: Count = 8
    topk_group: Count = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 2.5
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    num_nextn_predict_layers: CountOrZero = 1

    def layer(self, index: int) -> Layer:
        return Layer(self.attention(index), self.feed_forward(index))

    def prediction(self) -> PredictionLayer | None:
        if not self.num_nextn_predict_layers:
            return None
        name = f"model.layers.{self.num_hidden_layers}"
        return PredictionLayer(
            layer=self.layer(self.num_hidden_layers - 1),
            name=name,
            embedding_norm=f"{name}.enorm",
            state_norm=f"{name}.hnorm",
            projection=f"{name}.eh_proj",
            final_norm=f"{name}.shared_head.norm",
        )

    def is_dense(self, index: int) -> bool:
        return index < self.first_k_dense_replace

    def feed_forward(self, index: int) -> Mlp | MixtureOfExperts:
        if self.is_dense(index):
            return Mlp(self.intermediate_size)
        router = Router(
            scores="sigmoid",
            renormalizes=self.norm_topk_prob,
            groups=self.n_group,
            chosen_groups=self.topk_group,
            scale=self.routed_scaling_factor,
            has_corrections=True,
        )
        inner = self.moe_intermediate_size
        return MixtureOfExperts(
            count=self.n_routed_experts,
            chosen=self.num_experts_per_tok,
            inner=inner,
            router=router,
            shared=SharedExpert(self.n_shared_experts * inner) if self.n_shared_experts else None,
        )
