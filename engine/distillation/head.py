"""An EAGLE-3 head as it is trained: one decoder layer over the model's features and the next token."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from saltgate.engine.distillation.batches import Batch
from saltgate.engine.distillation.replies import Reply
from saltgate.engine.distillation.vocabulary import Vocabulary

HEAD_SIZE = 64
ROPE_THETA = 10_000.0
NORM_EPSILON = 1e-5
_REPLIES_FOR_SCALES = 64


def feature_layers(layers: int) -> tuple[int, int, int]:
    """How many layers come before each feature. Late ones are the quickest to learn from."""
    return min(layers // 2, layers - 2), min(layers * 3 // 4, layers - 1), layers


class Head(nn.Module):
    """Only the last norm has weights to learn, since a matrix follows each of the others.

    It estimates the model's final states times `basis`. There, all directions move the logits about equally.
    In the model's own basis, a few would move them so much that only a small learning rate was stable.
    """

    embeddings: Tensor
    feature_scales: Tensor
    basis: Tensor
    output_rows: Tensor

    def __init__(self, vocabulary: Vocabulary, replies: Sequence[Reply]) -> None:
        super().__init__()
        self.size = size = vocabulary.embeddings.shape[1]
        # transformers wants a number of heads that divides the hidden size.
        self.heads = max(one for one in range(1, max(1, size * 2 // 3 // HEAD_SIZE) + 1) if size % one == 0)
        width = self.heads * HEAD_SIZE
        sample = replies[:_REPLIES_FOR_SCALES]
        features = torch.cat([one.features[one.prompt_rows :] for one in sample]).float()
        self.register_buffer("embeddings", vocabulary.embeddings, persistent=False)
        self.register_buffer("feature_scales", _scales(_norm(features.view(-1, 3, size))))
        states = torch.cat([one.states[one.prompt_rows :] for one in sample]).float()
        basis, output_rows = _whitened(vocabulary)
        basis_scale = (states @ basis).square().mean().sqrt()
        self.register_buffer("basis", basis / basis_scale)
        self.register_buffer("output_rows", output_rows * basis_scale)
        self.fusion = nn.ParameterList(_matrix(size, size, 0.2) for _ in range(3))
        self.qkv_of_token = _matrix(3 * width, size, 0.8)
        self.qkv_of_state = _matrix(3 * width, size, 0.8)
        self.attention_output = _matrix(size, width, 0.1)
        self.gate_up = _matrix(2 * size, size, 1)
        self.down = _matrix(size, size, 0.1)
        self.log_gains = nn.Parameter(torch.full((size,), -0.2))
        self._start_from_the_model(_scales(states))

    @property
    def norm_weight(self) -> Tensor:
        return self.log_gains.exp()

    def forward(self, batch: Batch) -> list[Tensor]:
        """For each step, its origins' estimates of the model's final states.

        As when it drafts, a later step reads the head's own output in place of the model's features. It
        attends to the rows up to its origin, and to the earlier steps from that origin.
        """
        features = (_norm(batch.features.view(-1, 3, self.size)) / self.feature_scales).unbind(1)
        hidden = _norm(torch.stack(list(map(functional.linear, features, self.fusion))).sum(0))
        queries, *context = self._qkv(hidden, batch.next_tokens, batch.positions)
        drafted: list[Sequence[Tensor]] = []  # the keys and values of each step after the first
        rows, estimates = torch.arange(len(hidden), device=hidden.device), []
        for step, (origins, counts) in enumerate(zip(batch.origins, batch.origin_counts, strict=True)):
            kept, rows, positions = torch.searchsorted(rows, origins), origins, batch.positions[origins]
            hidden = hidden.index_select(0, kept)
            if step:
                queries, *own = self._qkv(hidden, batch.next_tokens[origins + step], positions + step)
                drafted = [*([one.index_select(0, kept) for one in pair] for pair in drafted), own]
            else:
                queries = queries.index_select(0, kept)
            attended = _attend(queries, positions, counts, context, batch.rows, drafted)
            hidden = hidden + functional.linear(attended, self.attention_output)
            gate, up = functional.linear(_norm(hidden), self.gate_up).chunk(2, dim=1)
            hidden = _norm(hidden + functional.linear(functional.silu(gate) * up, self.down))
            estimates.append(hidden * self.norm_weight)
        return estimates

    def _qkv(self, hidden: Tensor, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        of_token = functional.linear(_norm(self.embeddings[tokens].float()), self.qkv_of_token)
        joined = of_token + functional.linear(hidden, self.qkv_of_state)
        queries, keys, values = joined.view(-1, 3, self.heads, HEAD_SIZE).unbind(1)
        speeds = ROPE_THETA ** (-torch.arange(0, HEAD_SIZE, 2, device=hidden.device) / HEAD_SIZE)
        angles = positions[:, None, None] * speeds
        return _rotated(queries, angles), _rotated(keys, angles), values

    @torch.no_grad()
    def _start_from_the_model(self, state_scales: Tensor) -> None:
        """Starts from the last layer's state, with most heads passing on their own position's token.

        Attention is the token's only way into the residual, and a random start takes long to find it.
        """
        self.fusion[-1] += self.basis * state_scales / 2
        width = max(1, self.heads * 3 // 4) * HEAD_SIZE
        for matrix in (self.qkv_of_token, self.qkv_of_state):
            queries, keys, values = matrix.chunk(3)
            queries[:width] = keys[:width]
            queries[width:] *= 0.2
            values[:width] = torch.eye(width, self.size) * (matrix is self.qkv_of_token)


def _attend(
    queries: Tensor,
    positions: Tensor,
    counts: list[int],
    context: Sequence[Tensor],
    rows: list[int],
    drafted: Sequence[Sequence[Tensor]],
) -> Tensor:
    """Attention within each reply, which has its `counts` of queries and its `rows` of keys and values."""
    sources = [[torch.split(one, rows) for one in context]]
    sources += [[torch.split(one, counts) for one in pair] for pair in drafted]
    results = []
    for reply, (own, at) in enumerate(
        zip(*(torch.split(one, counts) for one in (queries, positions)), strict=True)
    ):
        if not len(own):
            continue
        keys, values = (torch.cat([pair[side][reply] for pair in sources]) for side in (0, 1))
        is_earlier = torch.arange(rows[reply], device=at.device) <= at[:, None]
        mask = torch.cat([is_earlier, *[at == at[:, None]] * len(drafted)], dim=1)
        own, keys, values = (one.transpose(0, 1)[None] for one in (own, keys, values))
        results.append(functional.scaled_dot_product_attention(own, keys, values, mask)[0].transpose(0, 1))
    return torch.cat(results).flatten(1)


def _rotated(vectors: Tensor, angles: Tensor) -> Tensor:
    first, second = vectors.chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _norm(rows: Tensor) -> Tensor:
    return functional.rms_norm(rows, rows.shape[-1:], eps=NORM_EPSILON)


def _matrix(outputs: int, inputs: int, gain: float) -> nn.Parameter:
    return nn.Parameter(torch.randn(outputs, inputs) * gain / inputs**0.5)


def _whitened(vocabulary: Vocabulary) -> tuple[Tensor, Tensor]:
    """A symmetric basis for states, and the rows that give the same softmax from states in it."""
    weights = vocabulary.frequencies.sqrt()[:, None]
    weights = weights / weights.sum()
    rows = vocabulary.output_rows - (weights * vocabulary.output_rows).sum(0)
    variances, directions = torch.linalg.eigh(rows.T @ (weights * rows))
    deviations = (variances + 0.05 * variances.mean()).sqrt()
    return (directions * deviations) @ directions.T, rows @ (directions / deviations) @ directions.T


def _scales(rows: Tensor) -> Tensor:
    """Each column's root mean square. A model's are far apart, which would slow the training."""
    return rows.square().mean(0).sqrt().clamp(min=1e-6)
