"""Which heads and columns of a model each rank has."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import torch

from engine.errors import ModelError
from engine.models.plan import Attention, DeltaNet, Layer, ModelPlan
from engine.weights.cuts import LEAST_GROUP, WHOLE, Cut


class Channels(NamedTuple):
    own: range
    total: int


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    size: int = 1

    def heads(self, count: int, head_size: int = 1) -> Channels:
        """If there are fewer heads than ranks, neighbouring ranks have the same one."""
        first = self.rank * count // self.size
        return Channels(range(first * head_size, (first + self._own(count)) * head_size), count * head_size)

    def inner(self, width: int) -> Channels:
        """Of a feed-forward block. They are dealt out in runs, so that no group of int4 weights is torn."""
        run = LEAST_GROUP if width >= LEAST_GROUP * self.size else 1
        start, stop = (-(-width // run) * rank // self.size * run for rank in (self.rank, self.rank + 1))
        return Channels(range(start, min(stop, width)), width)

    def rows(self, *outputs: Channels) -> Cut:
        """Of a matrix whose outputs lie side by side."""
        if self.size == 1:
            return WHOLE
        starts = accumulate((one.total for one in outputs), initial=0)
        rows = [torch.arange(own.start, own.stop) + at for (own, _), at in zip(outputs, starts, strict=False)]
        return Cut(self._suffix, rows=torch.cat(rows))

    def columns(self, inputs: Channels) -> Cut:
        return WHOLE if self.size == 1 else Cut(self._suffix, columns=inputs.own)

    def of_attention(self, whole: Attention) -> Attention:
        return replace(whole, heads=self._own(whole.heads), kv_heads=self._own(whole.kv_heads))

    def of_delta_net(self, whole: DeltaNet) -> DeltaNet:
        return replace(whole, value_heads=self._own(whole.value_heads), key_heads=self._own(whole.key_heads))

    def of_model(self, whole: ModelPlan) -> ModelPlan:
        """What this rank holds, for sizing. The vocabulary is all on the first."""
        layers = tuple(map(self._of_layer, whole.layers))
        return replace(whole, layers=layers, vocab_size=0 if self.rank else whole.vocab_size)

    def _of_layer(self, whole: Layer) -> Layer:
        mixer = whole.mixer
        own = self.of_attention(mixer) if isinstance(mixer, Attention) else self.of_delta_net(mixer)
        inner = len(self.inner(whole.feed_forward.inner).own)
        return replace(whole, mixer=own, feed_forward=replace(whole.feed_forward, inner=inner))

    def _own(self, heads: int) -> int:
        return max(1, heads // self.size)

    @property
    def _suffix(self) -> str:
        return f".rank{self.rank}of{self.size}"


def check_divides(plan: ModelPlan, size: int) -> None:
    if cause := _obstacle(plan, size):
        most = max(_heads(layer.mixer)[0] for layer in plan.layers)
        sizes = ", ".join(str(one) for one in range(1, most + 1) if not _obstacle(plan, one))
        raise ModelError(f"tensor_parallel_size is {size}, but {cause}; this model can have {sizes}")


def _obstacle(plan: ModelPlan, size: int) -> str | None:
    for layer in plan.layers:
        heads, shared = _heads(layer.mixer)
        names = (
            ("attention", "KV") if isinstance(layer.mixer, Attention) else ("DeltaNet value", "DeltaNet key")
        )
        if heads % size:
            return f"the model's {heads} {names[0]} heads do not divide by that"
        if shared % size and size % shared:
            return f"the model's {shared} {names[1]} heads can be neither divided nor repeated evenly"
        if layer.feed_forward.inner < size:
            return f"the model's feed-forward blocks have only {layer.feed_forward.inner} columns"
    return None


def _heads(mixer: Attention | DeltaNet) -> tuple[int, int]:
    """Its heads, and those that several of them share."""
    if isinstance(mixer, Attention):
        return mixer.heads, mixer.kv_heads
    return mixer.value_heads, mixer.key_heads
