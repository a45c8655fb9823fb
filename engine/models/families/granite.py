"""Granite 3, dense or a mixture of experts: Llama's layers, with four multipliers."""

from dataclasses import replace

from saltgate.engine.models.config import Count, Positive
from saltgate.engine.models.families.llama import Llama
from saltgate.engine.models.layers.attention import Attention
from saltgate.engine.models.layers.experts import ExpertNames, MixtureOfExperts
from saltgate.engine.models.layers.layer import Layer
from saltgate.engine.models.layers.router import Router
from saltgate.engine.models.plan import ModelPlan

_NAMES = ExpertNames(module="block_sparse_moe", stacks=("input_linear", "output_linear"))
_ROUTER = Router(name="block_sparse_moe.router.layer")


class Granite(Llama, frozen=True, kw_only=True):
    attention_multiplier: Positive = 1
    embedding_multiplier: Positive = 1
    residual_multiplier: Positive = 1
    logits_scaling: Positive = 1

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), scale=self.attention_multiplier)

    def plan(self) -> ModelPlan:
        # Only norms read the residual. So it is divided once, instead of every update being multiplied.
        return replace(
            super().plan(),
            embedding_scale=self.embedding_multiplier / self.residual_multiplier,
            norm_epsilon=self.rms_norm_eps / self.residual_multiplier**2,
            logit_scale=1 / self.logits_scaling,
            overflows_float16=True,
        )


class GraniteMoe(Granite, frozen=True, kw_only=True):
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2

    def layer(self, index: int) -> Layer:
        count, chosen, inner = self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
        experts = MixtureOfExperts(count=count, chosen=chosen, inner=inner, router=_ROUTER, names=_NAMES)
        return Layer(self.attention(index), experts)
