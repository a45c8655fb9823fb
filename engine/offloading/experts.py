"""A model's experts where some are off the device: counts their reads, and moves them as the policy says."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from saltgate.engine.offloading.memory import OffloadMemory
from saltgate.engine.offloading.policy import ExpertPolicy


@dataclass
class Expert:
    is_resident: bool
    tensors: list[Tensor] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(one.nbytes for one in self.tensors)


class PlacedExperts:
    """The experts of all layers. Any two of one shape may swap, as some layers route more evenly."""

    def __init__(self, memory: OffloadMemory, device: torch.device) -> None:
        self.experts: list[Expert] = []
        self.swaps = 0
        self._memory = memory
        self._device = device
        self._counters: list[NDArray[np.int64]] = []
        self._cells: dict[int, tuple[Tensor, int]] = {}  # where each tensor's address is, by its id
        self._reviewed: NDArray[np.int64] | int = 0  # the reads until the last review
        self._bytes_until_review = 0

    def new_counters(self, count: int) -> Tensor:
        """For the reads of the next `count` experts. They are in host memory, so looking needs no wait."""
        counters = torch.zeros(count, dtype=torch.int64, pin_memory=self._device.type == "cuda")
        self._counters.append(counters.numpy())
        return counters

    def addresses_of(self, held: Sequence[Tensor]) -> Tensor:
        """A table of the tensors' addresses, which is kept right as they move."""
        table = torch.tensor([one.data_ptr() for one in held], device=self._device)
        self._cells |= {id(one): (table, at) for at, one in enumerate(held)}
        return table

    @property
    def reads(self) -> NDArray[np.int64]:
        """For each expert, the steps that have read it."""
        return np.concatenate([np.zeros(0, np.int64), *self._counters])

    @property
    def bytes_read(self) -> int:
        """From off the device, by steps and by swaps."""
        return self._bytes_until_review + self._missed_bytes(self.reads - self._reviewed)

    def review(self) -> None:
        reads = self.reads
        recent, self._reviewed = reads - self._reviewed, reads
        self._bytes_until_review += self._missed_bytes(recent)
        for members, policy in self._pools:
            for evicted, fetched in policy.review(recent[members]):
                self._swap(self.experts[members[evicted]], self.experts[members[fetched]])

    def _missed_bytes(self, reads: NDArray[np.int64]) -> int:
        return sum(
            int(reads[members][~policy.is_resident].sum()) * self.experts[members[0]].size
            for members, policy in self._pools
        )

    @cached_property
    def _pools(self) -> list[tuple[NDArray[np.int64], ExpertPolicy]]:
        """The numbers of the experts of each shape, with their policy."""
        alike = defaultdict(list)
        for number, expert in enumerate(self.experts):
            alike[tuple((one.dtype, one.shape) for one in expert.tensors)].append(number)
        return [
            (np.array(members), ExpertPolicy(np.array([self.experts[one].is_resident for one in members])))
            for members in alike.values()
        ]

    def _swap(self, evicted: Expert, fetched: Expert) -> None:
        for pair in zip(evicted.tensors, fetched.tensors, strict=True):
            self._memory.swap(*pair)
            for tensor in pair:
                if cell := self._cells.get(id(tensor)):
                    table, at = cell
                    table[at].fill_(tensor.data_ptr())
        evicted.is_resident, fetched.is_resident = False, True
        self.swaps += 1
        self._bytes_until_review += fetched.size
