from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from msgspec.structs import replace

from engine import gpu_memory, sizing
from engine.cache.caches import Caches
from engine.cache.files import BlockFiles
from engine.cache.tiers import Tiers
from engine.config import EngineConfig
from engine.core import EngineCore
from engine.distributed.leader import leading
from engine.errors import ModelError
from engine.messages import ModelInfo, TierTokens
from engine.pages import DevicePages
from engine.placement import Placement
from engine.sampling.plan import GenerationDefaults
from engine.scheduler.pace import Pace
from engine.scheduler.scheduler import Scheduler
from engine.source import ModelSource
from engine.speculation.selection import DrafterSource
from engine.speculation.speculator import Speculator


def load_engine(config: EngineConfig, on_rank_lost: Callable[[], object] | None = None) -> EngineCore:
    """Put an engine together, or raise `ModelError`."""
    if config.tensor_parallel_size > 1:
        with leading(config, on_rank_lost) as source:
            return assemble(config, source)
    return assemble(config, ModelSource(config))


def assemble(config: EngineConfig, source: ModelSource) -> EngineCore:
    try:
        return _assemble(config, source)
    except torch.OutOfMemoryError as error:
        raise ModelError(
            "the model does not fit in the GPU's free memory; try --quantization int8 or int4"
        ) from error


def _assemble(config: EngineConfig, source: ModelSource) -> EngineCore:
    checkpoint, tokenizer, placement = source.checkpoint, source.tokenizer, source.placement
    defaults = GenerationDefaults.load(checkpoint, tokenizer.eos_token_id)
    if is_gpu := placement.device.type == "cuda":  # later models will be there too, within their own shares
        config = replace(config, weight_bytes_to_come=0)
    with ThreadPoolExecutor(1) as beside:
        # Only blocks that leave the process can meet other weights than those that made them.
        blocks_leave = _disk_folder(config) or config.has_peers
        fingerprint = beside.submit(checkpoint.fingerprint if blocks_leave else str)
        drafting = DrafterSource(config, source)
        model = source.load()

    size, budget = config.block_size, sizing.token_budget(config, placement)
    gpu_room = gpu_memory.room_for_cache(config, model, source, budget) if is_gpu else None
    counts = sizing.PoolSizer(config, model.plan, placement, drafting.block_bytes).page_counts(gpu_room)
    runner = source.runner_with(model, counts)
    layout = " ".join(pages.layout for pages in runner.pages)
    identity = f"{fingerprint.result()} {placement.quantization} {layout}".encode()
    page_bytes = sizing.page_bytes(model.plan, placement, size)
    block_bytes = sizing.block_bytes(page_bytes)
    tiers, *tier_blocks = _open_tiers(config, runner.pages, block_bytes, identity)
    caches = Caches(counts, tiers, block_size=size, token_budget=budget, window=model.plan.window)
    drafter = drafting.drafter(runner, counts["full"])

    sizes = TierTokens(*(blocks * size for blocks in (counts["full"], *tier_blocks)))
    context = min(source.context, sizes.device)
    description = placement.describe() + (f", {drafter.description}" if drafter else "")
    description += (
        f"; context {context:,} tokens, {_describe(sizes, counts.get('state'), block_bytes / size)}"
    )
    snapshot_tokens = -(-page_bytes.get("state", 0) // block_bytes) * size
    return EngineCore(
        info=ModelInfo(context, source.vocab_size, description, size, sizes, snapshot_tokens),
        identity=identity,
        tokenizer=tokenizer,
        defaults=defaults,
        scheduler=Scheduler(caches, _pace(config, placement)),
        runner=runner,
        speculator=Speculator(drafter, placement.free_rows, model.plan.unshared_weights) if drafter else None,
    )


def _describe(sizes: TierTokens, states: int | None, token_bytes: float) -> str:
    text = f"KV cache {sizes.device:,}" + (f" with {states:,} running states" if states else "")
    for tier, tokens in (("in RAM", sizes.ram), ("on disk", sizes.disk)):
        if tokens:
            text += f", {tokens:,} {tier} ({tokens * token_bytes / 1e9:,.1f} GB)"
    return text


def _pace(config: EngineConfig, placement: Placement) -> Pace:
    first, later = (
        ms / 1000 if ms else None for ms in (config.first_token_target_ms, config.per_token_target_ms)
    )
    return Pace(
        sizing.token_budget(config, placement), config.max_num_seqs, placement.free_rows, first, later
    )


def _open_tiers(
    config: EngineConfig, pages: list[DevicePages], block_bytes: int, identity: bytes
) -> tuple[Tiers, int, int]:
    """With the sizes of RAM and disk, in blocks."""
    ram_blocks = sizing.ram_blocks(config, block_bytes)
    if (folder := _disk_folder(config)) is None:
        return Tiers(pages, None, block_bytes=block_bytes, ram_blocks=ram_blocks), ram_blocks, 0
    try:
        tiers = Tiers(
            pages, files := BlockFiles(folder, identity), block_bytes=block_bytes, ram_blocks=ram_blocks
        )
        fitting = files.spare_bytes() // block_bytes + tiers.blocks_on_disk
    except OSError as error:
        raise ModelError(f"cannot keep a cache in {folder}: {error}") from error
    return tiers, ram_blocks, sizing.disk_blocks(config, fitting)


def _disk_folder(config: EngineConfig) -> Path | None:
    tiers = config.tiers
    has_disk = tiers.disk_tokens is None or tiers.disk_tokens >= config.block_size
    return Path(tiers.folder) if tiers.folder and has_disk else None
