"""What a head takes from the model without training: embeddings, and rows for the logits."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from saltgate.engine.distillation.replies import Reply

DRAFT_TOKENS = 8192
_PRIOR_SHARE = 0.05
_PRIOR_OFFSET = 100


class Vocabulary(NamedTuple):
    embeddings: Tensor  # of all the model's tokens
    draft_tokens: Tensor  # the ids that the head can propose, in rising order
    output_rows: Tensor  # the model's own, for those
    frequencies: Tensor  # of those


def token_frequencies(replies: Sequence[Reply], vocab_size: int) -> Tensor:
    """Counts in the replies, plus Zipf's law over ids, since a tokenizer numbers common tokens first.

    The replies alone would rank their topics' rare words above common words of other topics.
    """
    written = torch.cat([one.next_tokens[one.prompt_rows :] for one in replies])
    prior = _PRIOR_SHARE * len(written) / (torch.arange(vocab_size) + _PRIOR_OFFSET)
    return torch.bincount(written, minlength=vocab_size) + prior


def informed_embeddings(embeddings: Tensor, tokens: Tensor, lone_states: Tensor) -> Tensor:
    """Embeddings that also hold the model's states after each of the `tokens` alone, as principal components.

    Those say what tends to follow a token, which the replies are too few to teach for any but the commonest.
    Other tokens get a linear estimate from the model's embedding.
    """
    size = embeddings.shape[1]
    inputs = _standardized(functional.rms_norm(embeddings.float(), (size,)))
    known = inputs[tokens]
    states = (functional.rms_norm(one.float(), (size,)) for one in torch.split(lone_states, size, dim=1))
    joined = torch.cat([known, *map(_standardized, states)], dim=1)
    variances, directions = torch.linalg.eigh(joined.T @ joined / len(joined))
    # Half whitened, so that the first few components do not drown the others.
    scales = variances[-size:].clamp(min=1e-3) ** -0.25
    components = joined @ (directions[:, -size:] * scales).flip(1)
    ridge = 1e-2 * len(known) * torch.eye(size)
    table: Tensor = inputs @ torch.linalg.solve(known.T @ known + ridge, known.T @ components)
    table[tokens] = components
    return table.bfloat16()


def _standardized(rows: Tensor) -> Tensor:
    return (rows - rows.mean(0)) / rows.std(0).clamp(min=1e-6)
