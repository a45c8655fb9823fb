from torch import Tensor

from engine.kernels.layout import Batch, PagedKV
from engine.kernels.reference import Kernels, NormedProduct
from engine.models.config import LlamaConfig
from engine.models.rope import rotation_table
from engine.placement import Placement
from engine.weights.weights import Weights

_EMBEDDING = "model.embed_tokens"


class Llama:
    def __init__(self, config: LlamaConfig, weights: Weights, placement: Placement, max_length: int) -> None:
        self.config = config
        self.max_length = max_length
        self._kernels = placement.kernels
        self._activation_dtype = placement.activation_dtype
        self._rotations = rotation_table(config.rope_parameters, config.head_size, max_length).to(
            placement.device
        )
        self._embedding = weights.table(_EMBEDDING, config.vocab_size, config.hidden_size)
        self._layers = [
            _Layer(config, weights, placement.kernels, f"model.layers.{index}")
            for index in range(config.num_hidden_layers)
        ]
        self._norm = weights.vector("model.norm.weight", config.hidden_size)
        layer, table = (_EMBEDDING, self._embedding) if config.tie_word_embeddings else ("lm_head", None)
        self.head = weights.head(layer, config.vocab_size, config.hidden_size, table)

    def embed(self, token_ids: Tensor) -> Tensor:
        return self._embedding.index_select(0, token_ids).to(self._activation_dtype)

    def forward(self, residual: Tensor, batch: Batch, cache: list[PagedKV]) -> Tensor:
        """From the tokens' embeddings, which it overwrites, to their last states. It writes their KV."""
        update = None
        for layer, kv in zip(self._layers, cache, strict=True):
            update = layer.forward(residual, update, self._rotations, kv, batch)
        return self._kernels.add_rms_norm(residual, update, self._norm, self.config.rms_norm_eps)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden).float()


class _Layer:
    def __init__(self, config: LlamaConfig, weights: Weights, kernels: Kernels, name: str) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        query, key = config.num_attention_heads * config.head_size, config.kv_heads * config.head_size
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"
        self._kernels = kernels
        self._scale = config.head_size**-0.5

        def normed(norm: str, outputs: dict[str, int], bias: bool) -> NormedProduct:
            weight = weights.vector(f"{name}.{norm}.weight", hidden)
            return kernels.after_norm(weights.linear(outputs, hidden, bias=bias), weight, config.rms_norm_eps)

        qkv = {f"{attention}.q_proj": query, f"{attention}.k_proj": key, f"{attention}.v_proj": key}
        self._qkv = normed("input_layernorm", qkv, config.attention_bias)
        self._output = weights.linear({f"{attention}.o_proj": hidden}, query, bias=config.attention_bias)
        gate_up = {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}
        self._gate_up = normed("post_attention_layernorm", gate_up, config.mlp_bias)
        self._down = kernels.after_gate(
            weights.linear({f"{mlp}.down_proj": hidden}, inner, bias=config.mlp_bias), "silu"
        )

    def forward(
        self, residual: Tensor, update: Tensor | None, rotations: Tensor, kv: PagedKV, batch: Batch
    ) -> Tensor:
        """Returns this layer's last update, which the next norm adds to `residual` as it reads it."""
        queries = self._kernels.rope_and_store(self._qkv(residual, update), rotations, kv, batch)
        attended = self._output(self._kernels.attention(queries, kv, batch, self._scale))
        return self._down(self._gate_up(residual, attended))
