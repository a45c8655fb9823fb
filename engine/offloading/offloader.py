"""Decides, as one rank's model loads, which of its matrices are kept off the device."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Self

from torch import Tensor

from saltgate.engine.devices.placement import Placement
from saltgate.engine.kernels.activations import ExpertActivation
from saltgate.engine.kernels.layout import Routing, WeightMemory
from saltgate.engine.kernels.reference.kernels import Kernels, Mixture, Product
from saltgate.engine.offloading.budget import GIB, MatrixKind
from saltgate.engine.offloading.experts import Expert, PlacedExperts
from saltgate.engine.offloading.memory import MappedMemory, OffloadMemory, PinnedMemory
from saltgate.engine.offloading.policy import REVIEW_STEPS


class Offloader:
    """Keeps the first matrices of each kind off the device, up to its quota in bytes. Experts may move."""

    def __init__(self, quotas: Mapping[MatrixKind, int], memory: OffloadMemory, placement: Placement) -> None:
        self.placed = PlacedExperts(memory, placement.device)
        self._left = dict(quotas)
        self._memory = memory
        self._kernels = placement.kernels
        self._dense_bytes = self._steps = 0

    @classmethod
    def open(cls, quotas: Mapping[MatrixKind, int], placement: Placement, folder: Path) -> Self:
        """A CPU's file goes into `folder`."""
        if placement.device.type == "cuda":
            return cls(quotas, PinnedMemory(sum(quotas.values()), placement.device), placement)
        return cls(quotas, MappedMemory(folder), placement)

    def loading(self, kind: MatrixKind) -> AbstractContextManager[None]:
        """A block for making products that every step reads."""
        return self._keeping(partial(self._hold_dense, kind))

    def mixture(
        self,
        count: int,
        load: Callable[[int], tuple[Product, Product]],
        activation: ExpertActivation,
    ) -> Mixture:
        """Of `count` experts, for each of which `load` makes the products up and down."""
        products = []
        for index in range(count):
            self.placed.experts.append(expert := Expert(is_resident=self._left["experts"] <= 0))
            with self._keeping(partial(self._hold_expert, expert)):
                products.append(load(index))
        gate_ups, downs = zip(*products, strict=True)
        with self.loading("experts"):
            mixture = self._kernels.mixture(gate_ups, downs, activation)
        return partial(_counting, self._kernels, self.placed.new_counters(count), mixture)

    def after_step(self) -> None:
        self._steps += 1
        if self._steps % REVIEW_STEPS == 0:
            self.placed.review()

    def bytes_read(self) -> int:
        """From off the device, so far. A matrix counts once for each step or swap that reads it."""
        return self._steps * self._dense_bytes + self.placed.bytes_read

    def describe(self) -> str:
        experts = self.placed.experts
        size = self._dense_bytes + sum(one.size for one in experts if not one.is_resident)
        text = f"{size / GIB:,.2f} GiB offloaded to {self._memory.name}"
        resident = sum(one.is_resident for one in experts)
        return f"{text} ({resident:,} of {len(experts):,} experts resident)" if experts else text

    def _keeping(self, hold: Callable[[Tensor], Tensor | None]) -> AbstractContextManager[None]:
        return self._kernels.keeping_weights_in(WeightMemory(hold, self.placed.addresses_of))

    def _hold_dense(self, kind: MatrixKind, values: Tensor) -> Tensor | None:
        if self._left[kind] <= 0:
            return None
        self._left[kind] -= values.nbytes
        self._dense_bytes += values.nbytes
        return self._memory.hold(values, is_resident=False)

    def _hold_expert(self, expert: Expert, values: Tensor) -> Tensor:
        self._left["experts"] -= values.nbytes
        expert.tensors.append(held := self._memory.hold(values, is_resident=expert.is_resident))
        return held


def _counting(kernels: Kernels, counters: Tensor, mixture: Mixture, x: Tensor, routing: Routing) -> Tensor:
    kernels.count_experts(routing, counters)
    return mixture(x, routing)
