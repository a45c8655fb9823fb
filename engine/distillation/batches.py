"""Replies packed for one pass of the head, which drafts several tokens from each of many positions."""

from collections.abc import Iterator, Sequence
from random import Random
from typing import NamedTuple, Self

import torch
from torch import Tensor

from saltgate.engine.distillation.replies import Reply, packed

_CACHED_SHARE = 0.2


class Batch(NamedTuple):
    """`origins` has, for each step, the rows that a draft starts from: some of those of the step before.

    At step `k`, the draft from row `i` reads `next_tokens[i + k]`, and should match `states[i + k + 1]`.
    """

    features: Tensor
    states: Tensor
    next_tokens: Tensor
    positions: Tensor
    rows: list[int]  # of each reply
    origins: list[Tensor]
    origin_counts: list[list[int]]  # for each step, of each reply

    @classmethod
    def of(cls, replies: Sequence[Reply], shares: Sequence[float], device: torch.device) -> Self:
        """Each step takes its share of the positions, chosen at random."""
        tensors = packed(replies)
        rows = tensors["rows"].tolist()
        positions = torch.cat([torch.arange(count) for count in rows])
        owners = torch.repeat_interleave(tensors["rows"])
        is_written = positions >= tensors["prompt_rows"][owners]
        rows_after, lots = tensors["rows"][owners] - positions - 1, torch.rand(len(positions))
        origins = [
            (is_written & (rows_after > step) & (lots < share)).nonzero()[:, 0]
            for step, share in enumerate(shares)
        ]
        return cls(
            tensors["features"].to(device).float(),
            tensors["states"].to(device).float(),
            tensors["next_tokens"].to(device),
            positions.to(device),
            rows,
            [one.to(device) for one in origins if len(one)],
            [torch.bincount(owners[one], minlength=len(rows)).tolist() for one in origins if len(one)],
        )


def shuffled_groups(replies: Sequence[Reply], tokens: int, random: Random) -> Iterator[list[Reply]]:
    """Yields groups of about so many tokens, epoch after epoch.

    Some lack the features of a part of their prompt, as a request does whose prefix comes from a tier of the
    cache.
    """
    group: list[Reply] = []
    while True:
        for reply in random.sample(replies, len(replies)):
            is_cached = random.random() < _CACHED_SHARE
            group.append(reply.without_features(random.randint(0, reply.prompt_rows)) if is_cached else reply)
            if sum(one.length for one in group) >= tokens:
                yield group
                group = []
