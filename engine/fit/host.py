"""What a host has room for."""

from dataclasses import dataclass, replace
from typing import Self

import torch

from saltgate.engine.devices import machine


@dataclass(frozen=True)
class Gpus:
    """The first one's bytes. The others are taken to be like it, since asking would take their memory."""

    count: int
    total: int
    free: int
    own: int = 0  # that this process has already


@dataclass(frozen=True)
class Host:
    """Its free `ram`, and its `gpus` if the model is to run on those."""

    ram: int
    gpus: Gpus | None = None

    @classmethod
    def measure(cls, device: torch.device) -> Self:
        if device.type != "cuda":
            return cls(machine.free_memory())
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        gpus = Gpus(torch.cuda.device_count(), total, free, torch.cuda.memory_reserved(device))
        return cls(machine.free_memory(), gpus)

    def idle(self) -> Self:
        """As it would be if nothing else ran on it."""
        return replace(
            self, ram=machine.total_memory(), gpus=self.gpus and replace(self.gpus, free=self.gpus.total)
        )
