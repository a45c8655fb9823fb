from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from engine import sizing
from engine.cache.files import BlockFiles
from engine.cache.pool import BlockPool
from engine.cache.tiers import Tiers
from engine.config import EngineConfig
from engine.core import EngineCore
from engine.errors import ModelError
from engine.messages import ModelInfo, TierTokens
from engine.pages import DevicePages
from engine.placement import Placement
from engine.runner import ModelRunner
from engine.sampling.plan import GenerationDefaults
from engine.scheduler.pace import Pace
from engine.scheduler.scheduler import Scheduler
from engine.source import ModelSource
from engine.speculation.selection import DrafterSource


def load_engine(config: EngineConfig) -> EngineCore:
    """Put an engine together, or raise `ModelError`."""
    return assemble(config, ModelSource(config))


def assemble(config: EngineConfig, source: ModelSource) -> EngineCore:
    try:
        return _assemble(config, source)
    except torch.OutOfMemoryError as error:
        raise ModelError(
            "the model does not fit in the GPU's free memory; try --quantization int8 or int4"
        ) from error


def _assemble(config: EngineConfig, source: ModelSource) -> EngineCore:
    checkpoint, tokenizer, placement, context = (
        source.checkpoint,
        source.tokenizer,
        source.placement,
        source.context,
    )
    defaults = GenerationDefaults.load(checkpoint, tokenizer.eos_token_id)
    with ThreadPoolExecutor(1) as beside:
        # Only blocks on disk can outlive the weights that made them.
        fingerprint = beside.submit(checkpoint.fingerprint if _disk_folder(config) else str)
        drafting = DrafterSource(config, source)
        model = source.load()

    pool = BlockPool(sizing.block_count(config, model, placement, drafting.kv_bytes), config.block_size)
    vocab_size = source.vocab_size
    runner = ModelRunner(
        model, placement, block_count=pool.block_count, block_size=pool.block_size, vocab_size=vocab_size
    )
    identity = f"{fingerprint.result()} {placement.quantization} {runner.pages.layout}".encode()
    tiers, *tier_blocks = _open_tiers(config, runner.pages, identity)
    sizes = TierTokens(*(blocks * pool.block_size for blocks in (pool.block_count, *tier_blocks)))
    context = min(context, sizes.device)
    drafter = drafting.drafter(runner, pool.block_count)
    description = placement.describe() + (f", {drafter.description}" if drafter else "")
    description += f"; context {context:,} tokens, KV cache {sizes.device:,}"
    for tier, blocks in zip(("in RAM", "on disk"), tier_blocks, strict=True):
        if blocks:
            gigabytes = blocks * runner.pages.block_bytes / 1e9
            description += f", {blocks * pool.block_size:,} {tier} ({gigabytes:,.1f} GB)"
    return EngineCore(
        info=ModelInfo(context, vocab_size, description, pool.block_size, sizes),
        identity=identity,
        tokenizer=tokenizer,
        defaults=defaults,
        scheduler=Scheduler(pool, tiers, _pace(config, placement)),
        runner=runner,
        drafter=drafter,
    )


def _pace(config: EngineConfig, placement: Placement) -> Pace:
    first, later = (
        ms / 1000 if ms else None for ms in (config.first_token_target_ms, config.per_token_target_ms)
    )
    return Pace(
        sizing.token_budget(config, placement), config.max_num_seqs, placement.free_rows, first, later
    )


def _open_tiers(config: EngineConfig, pages: DevicePages, identity: bytes) -> tuple[Tiers, int, int]:
    """With the sizes of RAM and disk, in blocks."""
    ram_blocks = sizing.ram_blocks(config, pages.block_bytes)
    if (folder := _disk_folder(config)) is None:
        return Tiers(pages, None, ram_blocks=ram_blocks), ram_blocks, 0
    try:
        tiers = Tiers(pages, files := BlockFiles(folder, identity), ram_blocks=ram_blocks)
        fitting = files.spare_bytes() // pages.block_bytes + tiers.blocks_on_disk
    except OSError as error:
        raise ModelError(f"cannot keep a cache in {folder}: {error}") from error
    return tiers, ram_blocks, sizing.disk_blocks(config, fitting)


def _disk_folder(config: EngineConfig) -> Path | None:
    tiers = config.tiers
    has_disk = tiers.disk_tokens is None or tiers.disk_tokens >= config.block_size
    return Path(tiers.folder) if tiers.folder and has_disk else None
