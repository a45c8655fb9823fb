"""The forward pass of BERT, RoBERTa and XLM-RoBERTa."""

import re
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from saltgate.engine.devices.copies import upload_indices
from saltgate.engine.devices.placement import Placement
from saltgate.engine.kernels.layout import LayerNorm, PackedBatch
from saltgate.engine.kernels.reference.kernels import Kernels
from saltgate.engine.pooling.bert import BertConfig
from saltgate.engine.pooling.packing import Indices, PackedInputs
from saltgate.engine.weights.weights import Weights


class BertEncoder:
    def __init__(self, config: BertConfig, weights: Weights, placement: Placement) -> None:
        self._config = config
        self._placement = placement
        hidden = config.hidden_size
        self._words = weights.table("embeddings.word_embeddings", config.vocab_size, hidden)
        positions = weights.floats(
            "embeddings.position_embeddings.weight", config.max_position_embeddings, hidden
        )
        types = weights.floats("embeddings.token_type_embeddings.weight", config.type_vocab_size, hidden)
        # A row for each position under each of a pair's two token types, so that a step looks up only one.
        self._places = (types[:2, None] + positions).flatten(0, 1).to(placement.activation_dtype)
        self._norm = _layer_norm(config, weights, "embeddings")
        self._layers = [
            _EncoderLayer(config, weights, placement.kernels, f"encoder.layer.{index}")
            for index in range(config.num_hidden_layers)
        ]

    @staticmethod
    def tensor_name(saved: str) -> str:
        """A tensor's name in a model without a head. The first BERT checkpoints have gamma and beta."""
        name = re.sub(r"^(bert|roberta)\.", "", saved)
        return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")

    def __call__(self, inputs: PackedInputs) -> Iterator[Tensor]:
        placement, lists = self._placement, [inputs.token_ids, self._place_rows(inputs), inputs.starts]
        token_ids, places, starts = upload_indices(lists, placement.device)
        words = self._words.index_select(0, token_ids).to(placement.activation_dtype)
        states = placement.kernels.add_layer_norm(words, self._places.index_select(0, places), self._norm)
        batch = PackedBatch(starts)
        for layer in self._layers:
            states = layer.forward(states, batch)
            yield states

    def _place_rows(self, inputs: PackedInputs) -> Indices:
        config, rows = self._config, inputs.positions
        if config.is_roberta:
            counts = inputs.token_ids != config.pad_token_id
            counted = counts.cumsum()
            before_input = (counted - counts)[inputs.starts[:-1]].repeat(inputs.lengths)
            rows = (counted - before_input) * counts + config.pad_token_id
        if config.type_vocab_size > 1:
            is_second = inputs.positions >= inputs.second_starts.repeat(inputs.lengths)
            rows = rows + is_second * config.max_position_embeddings
        return rows.astype(np.int32)


class _EncoderLayer:
    """Attention in both directions and an MLP, with a norm after each."""

    def __init__(self, config: BertConfig, weights: Weights, kernels: Kernels, name: str) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        self._kernels = kernels
        self._heads = config.num_attention_heads
        self._scale = (hidden // self._heads) ** -0.5
        parts = {f"{name}.attention.self.{part}": hidden for part in ("query", "key", "value")}
        self._to_qkv = weights.linear(parts, hidden, bias=True)
        self._output = weights.linear({f"{name}.attention.output.dense": hidden}, hidden, bias=True)
        self._after_attention = _layer_norm(config, weights, f"{name}.attention.output")
        up = weights.linear({f"{name}.intermediate.dense": inner}, hidden, bias=True)
        down = weights.linear({f"{name}.output.dense": hidden}, inner, bias=True)
        self._mlp = kernels.mlp(up, "gelu_erf" if config.hidden_act == "gelu" else "gelu", down)
        self._after_mlp = _layer_norm(config, weights, f"{name}.output")

    def forward(self, states: Tensor, batch: PackedBatch) -> Tensor:
        kernels = self._kernels
        attended = kernels.packed_attention(
            self._to_qkv(states), batch, self._heads, self._heads, self._scale
        )
        states = kernels.add_layer_norm(states, self._output(attended), self._after_attention)
        return kernels.add_layer_norm(states, self._mlp(states), self._after_mlp)


def _layer_norm(config: BertConfig, weights: Weights, parent: str) -> LayerNorm:
    weight, bias = (
        weights.vector(f"{parent}.LayerNorm.{one}", config.hidden_size) for one in ("weight", "bias")
    )
    return LayerNorm(weight, bias, config.layer_norm_eps)
