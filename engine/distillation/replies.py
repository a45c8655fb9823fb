"""A reply of the model with its hidden states, and many as the tensors of one file."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Reply(NamedTuple):
    """A row for each position of a reply, after `prompt_rows` that are only there to be attended to."""

    features: Tensor  # three layers' residuals, side by side
    states: Tensor  # the final hidden states, which give the model's logits
    next_tokens: Tensor
    prompt_rows: int

    @property
    def length(self) -> int:
        """The number of tokens that the model wrote."""
        return len(self.next_tokens) - self.prompt_rows

    def without_features(self, rows: int) -> "Reply":
        """With zeros for the features of its first `rows`."""
        return self._replace(
            features=torch.cat([torch.zeros_like(self.features[:rows]), self.features[rows:]])
        )


def packed(replies: Sequence[Reply]) -> dict[str, Tensor]:
    return {
        "features": torch.cat([one.features for one in replies]),
        "states": torch.cat([one.states for one in replies]),
        "next_tokens": torch.cat([one.next_tokens for one in replies]),
        "rows": torch.tensor([len(one.next_tokens) for one in replies]),
        "prompt_rows": torch.tensor([one.prompt_rows for one in replies]),
    }


def unpacked(tensors: dict[str, Tensor]) -> list[Reply]:
    rows = tensors["rows"].tolist()
    columns = (torch.split(tensors[name], rows) for name in ("features", "states", "next_tokens"))
    return list(map(Reply, *columns, tensors["prompt_rows"].tolist()))
