"""How many pages each cache and tier gets, and how long a context they allow."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import torch

from saltgate.engine.cache.kinds import CacheKind
from saltgate.engine.cache.kinds.blocks import least_window_tokens
from saltgate.engine.cache.kinds.states import LEAST_PAGES
from saltgate.engine.config import EngineConfig
from saltgate.engine.devices import machine
from saltgate.engine.devices.placement import Placement
from saltgate.engine.errors import ModelError
from saltgate.engine.messages import LEAST_STEP_SECONDS
from saltgate.engine.models.plan import ModelPlan
from saltgate.engine.scheduler.image_memory import bytes_for_prompts
from saltgate.engine.vision.plan import VisionPlan

_SHARE_OF_FREE_RAM = 0.5  # the rest is for the gateway, the database and the page cache
_RAM_TIER_SHARE = 0.1
_DISK_TIER_SHARE = 0.25
_WINDOW_SHARE = 0.25  # of the tokens: few enough to gain from long sequences, and not to starve short ones
_STATES_A_SEQUENCE = 4  # its own, and snapshots
_SLOWEST_CORE_FLOPS = 4e9
_SLOWEST_GPU_FLOPS = 2e12


class Workload(Protocol):
    """What a decoder's plan and an encoder's config both say of their work."""

    def multiplications(self, context: int) -> int: ...


def token_budget(config: EngineConfig, placement: Placement) -> int:
    # Every running stream waits for the whole step, and a CPU needs far longer for each token in it.
    return config.max_num_batched_tokens or (256 if placement.device.type == "cpu" else 4096)


def longest_step_seconds(plan: Workload, placement: Placement, tokens: int, context: int) -> float:
    """How long a very slow device takes over `tokens`, each of which is at the end of the `context`."""
    seconds = 2 * tokens * plan.multiplications(context) / (_slowest_flops(placement) * placement.shard.size)
    return max(LEAST_STEP_SECONDS, math.ceil(seconds))


def longest_tower_seconds(plan: ModelPlan, vision: VisionPlan, placement: Placement, tokens: int) -> float:
    """What the tower may add. One rank spends a step's `tokens` on it, and exceeds them by a layer."""
    layer = vision.tower.layer_multiplications(vision.processor.largest_tile)
    return math.ceil(2 * (layer + tokens * plan.active_weights) / _slowest_flops(placement))


def _slowest_flops(placement: Placement) -> float:
    return _SLOWEST_GPU_FLOPS if placement.device.type == "cuda" else _SLOWEST_CORE_FLOPS * placement.threads


def image_bytes(vision: VisionPlan, placement: Placement) -> int:
    """The most that images take while the engine runs."""
    working = vision.tower.working_bytes(vision.processor.largest_tile, placement.activation_dtype.itemsize)
    return working + bytes_for_prompts(vision)


def check_images_fit(text: ModelPlan, vision: VisionPlan, placement: Placement, offloaded: float) -> None:
    """Raises `ModelError` if the tower and its work would take over half of what the text model leaves."""
    formats = placement.quantization, placement.dtype.itemsize
    needed = vision.tower.weight_bytes(*formats) + image_bytes(vision, placement)
    resident = text.weight_bytes(*formats, placement.published) - offloaded
    if 2 * needed > (left := max(0, _free_bytes(placement) - resident)):
        raise ModelError(
            f"they need {needed / 1e9:,.1f} GB, which is over half of the {left / 1e9:,.1f} GB that the text "
            "model leaves free; quantize it further, or lower the largest size in its processor's config"
        )


def _free_bytes(placement: Placement) -> int:
    is_gpu = placement.device.type == "cuda"
    return torch.cuda.mem_get_info(placement.device)[0] if is_gpu else machine.free_memory()


class Room(NamedTuple):
    """Memory that holds `page_bytes` of each page: its `free` bytes, and those taken `by_default`."""

    page_bytes: dict[CacheKind, int]
    free: int
    by_default: int

    def less(self, taken: int) -> "Room":
        return Room(self.page_bytes, self.free - taken, self.by_default - taken)


def room_in_ram(config: EngineConfig, page_bytes: dict[CacheKind, int]) -> Room:
    by_default = 0 if config.kv_cache_tokens else int(_own_ram(config) * _SHARE_OF_FREE_RAM)
    return Room(page_bytes, machine.free_memory(), by_default)


@dataclass(frozen=True)
class PoolSizer:
    """Sizes the device's pools, which all follow from the number of blocks. A draft model has as many."""

    config: EngineConfig
    plan: ModelPlan
    placement: Placement
    page_bytes: dict[CacheKind, int]
    drafter_block_bytes: int

    def page_counts(self, rooms: list[Room]) -> dict[CacheKind, int]:
        """The fullest of the `rooms` sets the counts. The first has the drafter's pages too."""
        config, size = self.config, self.config.block_size
        if config.kv_cache_tokens is None:
            blocks = self._most_blocks(rooms, config.max_num_seqs * self.plan.positions // size)
        elif (blocks := self._most_blocks(rooms, wanted := config.kv_cache_tokens // size)) < wanted:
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
        return self.counts(blocks)

    def _most_blocks(self, rooms: list[Room], limit: int) -> int:
        for index, room in enumerate(rooms):
            taken = partial(self._bytes, room, 0 if index else self.drafter_block_bytes)
            space = room.free if self.config.kv_cache_tokens else room.by_default
            limit = bisect_right(range(1, limit + 1), space, key=taken)
        return limit

    def _bytes(self, room: Room, drafter_block_bytes: int, blocks: int) -> int:
        own = sum(count * room.page_bytes.get(kind, 0) for kind, count in self.counts(blocks).items())
        # The drafter's are all on the first GPU, and what it lacks for pages, no other GPU can use.
        gpus = self.placement.shard.size if self.placement.device.type == "cuda" else 1
        return own + blocks * drafter_block_bytes * gpus

    def counts(self, blocks: int) -> dict[CacheKind, int]:
        config, counts = self.config, dict.fromkeys(self.plan.cache_kinds, blocks)
        sizes, size = self.page_bytes, config.block_size
        if "window" in counts and sizes["full"]:
            chunk = self.plan.longest_chunk(token_budget(config, self.placement))
            least = least_window_tokens(self.plan.window, chunk, size) // size
            counts["window"] = min(blocks, max(least, int(blocks * _WINDOW_SHARE)))
        if "state" in counts:  # it gets as many bytes as the blocks do
            equal = blocks * sizes["full"] // sizes["state"]
            counts["state"] = max(LEAST_PAGES, min(equal, _STATES_A_SEQUENCE * config.max_num_seqs))
        return counts


def cache_share_of_ram(config: EngineConfig) -> float:
    """What a CPU's KV cache may take of the RAM that all weights leave, unless its size is set."""
    return _SHARE_OF_FREE_RAM * (config.host_share or config.memory_share)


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
    """The disk tier's size, where `fitting` counts the blocks there too. A set size holds on a full disk."""
    if config.tiers.disk_tokens is None:
        return max(1, int(fitting * _DISK_TIER_SHARE * (config.host_share or config.memory_share)))
    return config.tiers.disk_tokens // config.block_size


def _own_ram(config: EngineConfig) -> float:
    """This engine's share of the RAM that will be free once every model is loaded."""
    if (free := machine.free_memory()) < config.weight_bytes_to_come:
        raise ModelError(
            f"the models do not fit together: those after {config.model} need "
            f"{config.weight_bytes_to_come / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB of RAM is free; "
            "quantize them further, or serve fewer"
        )
    return (free - config.weight_bytes_to_come) * (config.host_share or config.memory_share)
