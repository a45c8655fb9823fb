"""A stand-in for a GPU. It computes on the CPU, and counts what a GPU's host would pay for."""

from collections import Counter
from contextlib import contextmanager
from functools import partial

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from saltgate.engine.devices import copies
from saltgate.engine.kernels.reference.kernels import Kernels

# What gives the host a tensor's contents, or has a result whose size depends on them.
_READING = {"tolist", "numpy", "__array__", "cpu", "item", "__bool__", "__int__", "__float__", "__index__"}
_SYNCHRONIZING = {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "masked_select", "equal"}
_OF_THE_HOST = {"lift_fresh", "to", "detach", "detach_", "empty", "new_empty", "resolve_conj", "resolve_neg"}


class StandInDevice(Kernels):
    """Kernels that pad and record as a GPU's do. A replay, like each of the sampler's kernels, is one launch.

    Within `watching`, the `counts` are of launches, waits, bytes sent, replays and recordings.
    """

    pads_steps = True
    most_recorded_rows = 32

    def __init__(self):
        self.counts = Counter()
        self.is_in_kernel = False
        for name in ("draw", "penalize", "probabilities"):
            setattr(self, name, partial(self._launch, getattr(self, name)))

    def recorder(self):
        def record(step):
            def replay():
                self.counts["replays"] += 1
                self._launch(lambda: result.copy_(step()))

            self.counts["recordings"] += 1
            result = self._launch(step)
            return result, replay

        return record

    @contextmanager
    def watching(self):
        def send(tensor, device):
            self.counts["bytes"] += tensor.nbytes
            self.counts["launches"] += 1
            return real_send(tensor, device)

        self.counts, real_send, copies._send = Counter(), copies._send, send
        try:
            with _Reads(self), _Launches(self):
                yield self.counts
        finally:
            copies._send = real_send

    def _launch(self, kernel, *arguments):
        self.counts["launches"] += 1
        self.is_in_kernel = True
        try:
            return kernel(*arguments)
        finally:
            self.is_in_kernel = False


class _Reads(TorchFunctionMode):
    """Counts a wait for each read, but only one for downloads that were queued together."""

    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result, counts = func(*args, **kwargs or {}), self._device.counts
        if self._device.is_in_kernel:
            return result
        if func.__name__ == "to" and "cpu" in args[1:]:
            if not (kwargs or {}).get("non_blocking"):
                counts["waits"] += 1
            result = result.view_as(result)
            result.queued_after = counts["launches"]
        elif (
            func.__name__ in _READING
            and (upto := getattr(args[0], "queued_after", None)) != counts["reached"]
        ):
            counts["waits"] += 1
            counts["reached"] = -1 if upto is None else upto
        return result


class _Launches(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if not (self._device.is_in_kernel or func.is_view or name in _OF_THE_HOST):
            by_mask = name.startswith("index") and isinstance(args[1], list | tuple) and _has_mask(args[1])
            self._device.counts["waits" if name in _SYNCHRONIZING or by_mask else "launches"] += 1
        return func(*args, **kwargs or {})


def _has_mask(indices):
    return any(one is not None and one.dtype == torch.bool for one in indices)
