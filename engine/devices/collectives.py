"""The collectives between the ranks of one model: NCCL on GPUs, and gloo on CPUs.

It makes no default process group, so a process can have several models, and a group of its own beside them.
"""

import os
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from saltgate.engine.devices.shard import Shard
from saltgate.engine.errors import ModelError

_c10d: Any = torch.distributed  # what it has depends on how torch was built

_CONNECT_TIMEOUT = timedelta(seconds=60)  # every rank has loaded its weights by then
_STEP_TIMEOUT = timedelta(minutes=10)  # for a rank that is stuck; one that dies is noticed at once


class RankGroup:
    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self._backend: Any = None
        self._is_on_gpus = False

    def check_possible(self, device: torch.device) -> None:
        size, is_gpu = self.shard.size, device.type == "cuda"
        if is_gpu and (gpus := torch.cuda.device_count()) < size:
            raise ModelError(
                f"tensor_parallel_size is {size}, but torch finds only {gpus} of the GPUs that it takes; "
                "lower it, or show more in CUDA_VISIBLE_DEVICES"
            )
        backend = "NCCL" if is_gpu else "Gloo"
        if not hasattr(_c10d, f"ProcessGroup{backend}"):
            raise ModelError(
                f"tensor_parallel_size is {size}, but this build of torch has no {backend}; set it to 1, or "
                "install another build"
            )

    def connect(self, folder: Path, device: torch.device) -> None:
        """Joins the group. All ranks call this at about the same time, with one private folder."""
        store = _c10d.FileStore(str(folder / "store"), self.shard.size)
        store.set_timeout(_CONNECT_TIMEOUT)
        self._is_on_gpus = device.type == "cuda"
        self._backend = (_nccl if self._is_on_gpus else _gloo)(store, self.shard)
        # NCCL connects and takes its buffers at first use: before memory is measured or a graph recorded.
        self.broadcast(probe := torch.ones(1, device=device))
        self.all_reduce(probe)
        probe.item()

    def broadcast(self, x: Tensor) -> None:
        """Overwrites `x` on every rank with rank 0's."""
        options = _c10d.BroadcastOptions()
        options.rootRank, options.timeout = 0, _STEP_TIMEOUT
        self._backend.broadcast([x], options).wait()

    def all_reduce(self, x: Tensor) -> None:
        """Sums `x` over the ranks, in place. On a GPU it is only queued, and a CUDA graph can record it."""
        if self._is_on_gpus:
            self._backend.allreduce([x]).wait()
            return
        # Gloo's all-reduce adds in an order that depends on a row's place, and so on the rest of the batch.
        parts = x.new_empty(self.shard.size, *x.shape).unbind()
        self._backend.allgather([list(parts)], [x]).wait()
        torch.add(parts[0], parts[1], out=x)
        for part in parts[2:]:
            x += part

    def abort(self) -> None:
        """Stops NCCL, from any thread. Unlike gloo, it would go on waiting for a rank that has died."""
        if self._is_on_gpus and self._backend:
            self._backend.abort()


def _gloo(store: Any, shard: Shard) -> Any:
    gloo = _c10d.ProcessGroupGloo
    options = gloo._Options()
    # Left alone, it would listen on whatever address the host's name has.
    options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], _CONNECT_TIMEOUT
    backend = gloo(store, shard.rank, shard.size, options)
    backend._set_default_timeout(_STEP_TIMEOUT)
    return backend


def _nccl(store: Any, shard: Shard) -> Any:
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    for name, value in (("NCCL_IB_DISABLE", "1"), ("NCCL_RAS_ENABLE", "0")):  # neither is for one machine
        os.environ.setdefault(name, value)
    nccl = _c10d.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = _STEP_TIMEOUT
    return nccl(store, shard.rank, shard.size, options)
