"""What a kind of layer must define. A decoder layer has two sublayers: a `Mixer`, then a `FeedForward`."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from saltgate.engine.cache.kinds import CacheKind
from saltgate.engine.devices.shard import Shard
from saltgate.engine.formats.sizes import KVFormats, head_bytes

if TYPE_CHECKING:
    from torch import Tensor

    from saltgate.engine.devices.placement import Placement
    from saltgate.engine.kernels.reference.kernels import NormedProduct
    from saltgate.engine.models.builder import LayerBuilder

LayerCache = Iterable["Tensor"]
"""One layer's cache. It yields its tensors, each with a row for each page, in the order of a stored page."""
MixerForward = Callable[["Tensor", "Tensor | None", Any, Any], "Tensor"]
"""Takes the residual and its pending update, then the layer's cache and the step's indices into that."""


class CacheSpec(ABC):
    """The layout of one layer's pages, from which its cache is both sized and allocated."""

    window: int | None = None  # the tokens that the layer looks back on, if not all
    layers_back: int = 0  # to the layer whose cache it reads, if it has none of its own
    is_replicated: bool = False  # every rank holds the same bytes

    @property
    def kind(self) -> CacheKind:
        return "window" if self.window else "full"

    @abstractmethod
    def page_bytes(self, block_size: int, formats: KVFormats) -> int: ...

    @abstractmethod
    def allocate(self, pages: int, block_size: int, placement: Placement) -> LayerCache: ...


@dataclass(frozen=True)
class KVSpec(CacheSpec):
    """A key and a value for each token and head. The layer gets a `PagedKV` and an `AttentionBatch`."""

    kv_heads: int
    head_size: int
    window: int | None = None

    def page_bytes(self, block_size: int, formats: KVFormats) -> int:
        return block_size * self.kv_heads * sum(head_bytes(self.head_size, one) for one in formats)

    def allocate(self, pages: int, block_size: int, placement: Placement) -> LayerCache:
        return placement.allocate_kv(pages, self.kv_heads, block_size, self.head_size)


@dataclass(frozen=True)
class SharedKVSpec(CacheSpec):
    """No pages. The layer gets the `PagedKV` that the one `layers_back` has written."""

    layers_back: int
    window: int | None = None

    def page_bytes(self, block_size: int, formats: KVFormats) -> int:
        return 0

    def allocate(self, pages: int, block_size: int, placement: Placement) -> LayerCache:
        return ()


@dataclass(frozen=True)
class StateSpec(CacheSpec):
    """A recurrent state of float32 tensors. The layer gets a list of those, and a `StateBatch`."""

    shapes: tuple[tuple[int, ...], ...]

    @property
    def kind(self) -> CacheKind:
        return "state"

    def page_bytes(self, block_size: int, formats: KVFormats) -> int:
        return 4 * sum(map(math.prod, self.shapes))

    def allocate(self, pages: int, block_size: int, placement: Placement) -> LayerCache:
        return [placement.allocate_floats(pages, *shape) for shape in self.shapes]


class Sublayer(ABC):
    """A frozen dataclass of settings, which raises `ValueError` if they do not go together.

    Its `build` loads the weights of the decoder layer called `layer`, and returns the forward function. That
    adds the previous sublayer's update to the residual, applies the norm called `norm`, and returns its own
    update. With tensor parallelism it returns this rank's part of that, and the `Layer` adds the parts up.
    """

    @abstractmethod
    def weight_count(self, hidden_size: int) -> int:
        """The number of weights in its matrices."""

    def active_weight_count(self, hidden_size: int) -> int:
        """The number of weights that each token is multiplied by."""
        return self.weight_count(hidden_size)

    def expert_weight_count(self, hidden_size: int) -> int:
        """The number of weights in the experts that a router picks among."""
        return 0

    def unquantized_weight_count(self, hidden_size: int) -> int:
        """The number of its weights that stay floats and on the device, if they are enough to count."""
        return 0

    def unshared_weight_count(self, hidden_size: int) -> float:
        """The number of weights that a second token in a step is likely to add to those read."""
        return 0

    @abstractmethod
    def why_not_split(self, ranks: int) -> str | None:
        """The reason why it cannot be sharded among so many ranks, or `None` if it can."""

    @abstractmethod
    def sharded(self, shard: Shard) -> Self:
        """The part of it that one rank holds, from which that rank's weights and cache are sized."""


class Mixer(Sublayer):
    """The sublayer in which a token reads earlier tokens, through a cache."""

    @property
    @abstractmethod
    def cache(self) -> CacheSpec: ...

    def context_multiplications(self, context: int) -> int:
        """The multiplications, beyond those by weights, for one token at the end of so long a context."""
        return 0

    @abstractmethod
    def build(self, builder: LayerBuilder, layer: str, norm: str) -> MixerForward: ...


class FeedForward(Sublayer):
    """The sublayer that transforms each token by itself."""

    @abstractmethod
    def build(self, builder: LayerBuilder, layer: str, norm: str) -> NormedProduct: ...


def why_heads_do_not_split(ranks: int, heads: int, name: str, shared: int, shared_name: str) -> str | None:
    """Checks `heads` that are divided among ranks, and the `shared` heads that groups of them read."""
    if heads % ranks:
        return f"the model's {heads} {name} heads do not divide by that"
    if shared % ranks and ranks % shared:
        return f"the model's {shared} {shared_name} heads can be neither divided nor repeated evenly"
    return None
