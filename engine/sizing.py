"""How many pages each cache and tier gets, and how long a context they allow."""

import math
from bisect import bisect_right
from dataclasses import dataclass

import torch

from engine import machine
from engine.cache.kinds.blocks import least_window_tokens
from engine.cache.kinds.states import LEAST_PAGES
from engine.config import EngineConfig
from engine.errors import ModelError
from engine.formats.kv import head_bytes
from engine.models.plan import Attention, CacheKind, DeltaNet, ModelPlan
from engine.placement import Placement

_SHARE_OF_FREE_RAM = 0.5  # the rest is for the gateway, the database and the page cache
_RAM_TIER_SHARE = 0.1
_DISK_TIER_SHARE = 0.25
_WINDOW_SHARE = 0.25  # of the tokens: few enough to gain from long sequences, and not to starve short ones
_STATES_A_SEQUENCE = 4  # its own, and snapshots


def token_budget(config: EngineConfig, placement: Placement) -> int:
    # Every running stream waits for the whole step, and a CPU needs far longer for each token in it.
    return config.max_num_batched_tokens or (256 if placement.device.type == "cpu" else 4096)


def wanted_context(config: EngineConfig, plan: ModelPlan) -> int:
    if (config.max_model_len or 0) > plan.positions:
        raise ModelError(
            f"max_model_len is {config.max_model_len}, but the model has only {plan.positions} positions"
        )
    return config.max_model_len or plan.positions


def check_fits(plan: ModelPlan, placement: Placement) -> None:
    is_gpu = placement.device.type == "cuda"
    free = torch.cuda.mem_get_info(placement.device)[0] if is_gpu else machine.free_memory()
    if (needed := plan.weight_bytes(placement.quantization, placement.dtype.itemsize)) > free:
        fitting = [one for one in ("int8", "int4") if plan.weight_bytes(one, placement.dtype.itemsize) < free]
        advice = f"try --quantization {fitting[0]}" if fitting else "free memory, or choose a smaller model"
        raise ModelError(
            f"the model does not fit: its {placement.weight_format} weights need {needed / 1e9:,.1f} GB, and "
            f"{free / 1e9:,.1f} GB of {'GPU memory' if is_gpu else 'RAM'} is free; {advice}"
        )


def page_bytes(plan: ModelPlan, placement: Placement, block_size: int) -> dict[CacheKind, int]:
    """Of a whole page, with every rank's part."""

    def of_layer(mixer: Attention | DeltaNet) -> int:
        if isinstance(mixer, DeltaNet):
            return sum(map(math.prod, mixer.state_shapes)) * torch.float32.itemsize
        return (
            block_size * mixer.kv_heads * sum(head_bytes(mixer.head_size, one) for one in placement.kv_types)
        )

    mixers = [layer.mixer for layer in placement.shard.of_model(plan).layers] * placement.shard.size
    return {kind: sum(of_layer(one) for one in mixers if one.cache == kind) for kind in plan.cache_kinds}


def block_bytes(pages: dict[CacheKind, int]) -> int:
    """What it takes to keep a block of tokens, without any snapshot."""
    return max(1, pages["full"] + pages.get("window", 0))


@dataclass(frozen=True)
class PoolSizer:
    """The pools' sizes all follow from the number of blocks. A drafter's cache has as many."""

    config: EngineConfig
    plan: ModelPlan
    placement: Placement
    drafter_block_bytes: int

    def page_counts(self, gpu_room: int | None) -> dict[CacheKind, int]:
        config, size = self.config, self.config.block_size
        room = machine.free_memory() if gpu_room is None else gpu_room
        if config.kv_cache_tokens is None:
            share = _own_ram(config) * _SHARE_OF_FREE_RAM if gpu_room is None else room
            blocks = self._most_blocks(share, config.max_num_seqs * self.plan.positions // size)
        elif (blocks := self._most_blocks(room, wanted := config.kv_cache_tokens // size)) < wanted:
            raise ModelError(
                f"kv_cache_tokens is {config.kv_cache_tokens}, but free memory holds only "
                f"{blocks * size} tokens"
            )
        # One sequence of full length must fit, or it could never finish.
        if blocks * size < (needed := config.max_model_len or size):
            raise ModelError(
                f"the KV cache holds {blocks * size} tokens in whole blocks, but one request may need "
                f"{needed}; raise kv_cache_tokens, free memory or lower max_model_len"
            )
        return self._counts(blocks)

    def _most_blocks(self, room: float, limit: int) -> int:
        return bisect_right(range(1, limit + 1), room, key=self._bytes)

    def _bytes(self, blocks: int) -> int:
        sizes = page_bytes(self.plan, self.placement, self.config.block_size)
        own = sum(count * sizes[kind] for kind, count in self._counts(blocks).items())
        # The drafter's are all on the first GPU, and what it lacks for pages, no other GPU can use.
        gpus = self.placement.shard.size if self.placement.device.type == "cuda" else 1
        return own + blocks * self.drafter_block_bytes * gpus

    def _counts(self, blocks: int) -> dict[CacheKind, int]:
        config, counts = self.config, dict.fromkeys(self.plan.cache_kinds, blocks)
        sizes = page_bytes(self.plan, self.placement, size := config.block_size)
        if "window" in counts and sizes["full"]:
            least = least_window_tokens(self.plan.window, token_budget(config, self.placement), size) // size
            counts["window"] = min(blocks, max(least, int(blocks * _WINDOW_SHARE)))
        if "state" in counts:  # it gets as many bytes as the blocks do
            equal = blocks * sizes["full"] // sizes["state"]
            counts["state"] = max(LEAST_PAGES, min(equal, _STATES_A_SEQUENCE * config.max_num_seqs))
        return counts


def ram_blocks(config: EngineConfig, block_bytes: int) -> int:
    fitting, asked = machine.free_memory() // block_bytes, config.tiers.ram_tokens
    if asked is None:
        return int(_own_ram(config) * _RAM_TIER_SHARE / block_bytes)
    if asked // config.block_size > fitting:
        raise ModelError(
            f"ram_cache_tokens is {asked}, but free memory holds only {fitting * config.block_size} tokens"
        )
    return asked // config.block_size


def disk_blocks(config: EngineConfig, fitting: int) -> int:
    """`fitting` includes those that are there. A size that is set stands even if the disk is full now."""
    if config.tiers.disk_tokens is None:
        return max(1, int(fitting * _DISK_TIER_SHARE * config.memory_share))
    return config.tiers.disk_tokens // config.block_size


def _own_ram(config: EngineConfig) -> float:
    """Its share of what will be free once every model is loaded."""
    if (free := machine.free_memory()) < config.weight_bytes_to_come:
        raise ModelError(
            f"the models do not fit together: those after {config.model} need "
            f"{config.weight_bytes_to_come / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB of RAM is free; "
            "quantize them further, or serve fewer"
        )
    return (free - config.weight_bytes_to_come) * config.memory_share
