"""Assembles an engine: loads the model, sizes and allocates its caches, and adds the scheduler."""

import gc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from msgspec.structs import replace

from saltgate.engine.cache.caches import Caches
from saltgate.engine.cache.files import BlockFiles
from saltgate.engine.cache.tiers import Tiers
from saltgate.engine.config import EngineConfig
from saltgate.engine.core.interfaces import Vision
from saltgate.engine.core.loop import EngineCore
from saltgate.engine.errors import ModelError
from saltgate.engine.kernels.layout import DrawParams
from saltgate.engine.loading import sizing
from saltgate.engine.loading.drafters import DrafterSource
from saltgate.engine.loading.source import ModelSource
from saltgate.engine.loading.stored_pages import StoredPages
from saltgate.engine.loading.vision import image_resources, load_tower
from saltgate.engine.messages import ModelInfo, TierTokens
from saltgate.engine.models.decoder import Decoder
from saltgate.engine.runtime.runner import ModelRunner
from saltgate.engine.runtime.shapes import padded_shapes
from saltgate.engine.runtime.spans import TokenSpan
from saltgate.engine.sampling.logprobs import ROWS_AT_ONCE
from saltgate.engine.scheduler.sampling_plan import GenerationDefaults
from saltgate.engine.scheduler.scheduler import Scheduler
from saltgate.engine.scheduler.step_limits import StepLimits

_GRAPH_BYTES_A_LAYER = 128 * 1024  # that the driver takes for each recorded shape
_TABLE_BYTES_A_TOKEN = 10  # of each running sequence: its counts for penalties, and its block tables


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
        fingerprint = beside.submit(source.fingerprint if blocks_leave else str)
        drafting = DrafterSource(config, source)
        tower = load_tower(source)
        model = source.load()
        drafting.attach(model)

    size, budget, page_bytes = config.block_size, sizing.token_budget(config, placement), source.page_bytes
    rooms = _gpu_rooms(config, model, source, budget) if is_gpu else source.rooms()
    vision = model.plan.vision if tower else None
    if vision and is_gpu:  # a CPU's cache leaves half of the RAM anyway
        rooms[0] = rooms[0].less(sizing.image_bytes(vision, placement) * placement.shard.size)
    sizer = sizing.PoolSizer(config, model.plan, placement, page_bytes, drafting.block_bytes)
    counts = sizer.page_counts(rooms)
    runner = source.runner_with(model, counts)
    runner.record_steps(budget)
    if placement.kernels.pads_steps:
        runner.warm_up_sampler()
    specs = model.plan.cache_specs(placement.shard)
    pages = [
        StoredPages(own, [spec for spec in specs if spec.kind == kind], size, placement)
        for kind, own in zip(model.plan.cache_kinds, runner.pages, strict=True)
    ]
    layout = " ".join(one.nominal_layout for one in pages)
    formats = (f"{placement.published.name} " if placement.published else "") + placement.quantization
    identity = f"{fingerprint.result()} {formats} {layout}".encode()
    stored = {
        kind: one.block_bytes
        for kind, one in zip(model.plan.cache_kinds, pages, strict=True)
        if page_bytes[kind]
    }
    block_bytes = max(1, stored.get("full", 0) + stored.get("window", 0))  # to store a block, without state
    tiers, *tier_blocks = _open_tiers(config, pages, block_bytes, identity)
    chunk = model.plan.longest_chunk(budget)
    caches = Caches(counts, tiers, block_size=size, token_budget=chunk, window=model.plan.window)
    if speculator := drafting.speculator(runner, counts["full"]):
        pages[0].on_write = speculator.drafter.loaded

    sizes = TierTokens(*(blocks * size for blocks in (counts["full"], *tier_blocks)))
    context = min(source.context, sizes.device)
    description = source.describe() + (f", {speculator.drafter.description}" if speculator else "")
    description += f", {model.offloader.describe()}" if model.offloader else ""
    description += ", takes images" if tower else ""
    cache_description = _describe(sizes, counts.get("state"), block_bytes / size)
    description += f"; context {context:,} tokens, {cache_description}"
    snapshot_tokens = -(-stored.get("state", 0) // block_bytes) * size
    longest_step = sizing.longest_step_seconds(model.plan, placement, chunk, context)
    if vision:
        longest_step += sizing.longest_tower_seconds(model.plan, vision, placement, budget)
    first, later = (ms and ms / 1000 for ms in (config.first_token_target_ms, config.per_token_target_ms))
    limits = StepLimits(
        budget, config.max_num_seqs, placement.free_rows, first, later, config.pipeline_parallel_size
    )
    return EngineCore(
        info=ModelInfo(
            context,
            source.vocab_size,
            description,
            size,
            sizes,
            snapshot_tokens,
            longest_step,
            placement.weight_format,
            takes_images=bool(tower),
        ),
        identity=identity,
        tokenizer=tokenizer,
        defaults=defaults,
        scheduler=Scheduler(caches, limits),
        runner=runner,
        offloaded_bytes_read=model.offloader.bytes_read if model.offloader else int,
        vision=Vision(image_resources(model.plan, size), tower.run) if tower else None,
        speculator=speculator,
    )


def _describe(sizes: TierTokens, states: int | None, token_bytes: float) -> str:
    text = f"KV cache {sizes.device:,}" + (f" with {states:,} running states" if states else "")
    for tier, tokens in (("in RAM", sizes.ram), ("on disk", sizes.disk)):
        if tokens:
            text += f", {tokens:,} {tier} ({tokens * token_bytes / 1e9:,.1f} GB)"
    return text


def _open_tiers(
    config: EngineConfig, pages: list[StoredPages], block_bytes: int, identity: bytes
) -> tuple[Tiers, int, int]:
    """Returns the tiers, with the sizes of RAM and disk in blocks."""
    ram_blocks = sizing.ram_blocks(config, block_bytes)
    if (folder := _disk_folder(config)) is None:
        return Tiers(pages, None, block_bytes=block_bytes, ram_blocks=ram_blocks), ram_blocks, 0
    try:
        files = BlockFiles(folder, identity)
        tiers = Tiers(pages, files, block_bytes=block_bytes, ram_blocks=ram_blocks)
        fitting = files.spare_bytes() // block_bytes + tiers.blocks_on_disk
    except OSError as error:
        raise ModelError(f"cannot keep a cache in {folder}: {error}") from error
    return tiers, ram_blocks, sizing.disk_blocks(config, fitting)


def _disk_folder(config: EngineConfig) -> Path | None:
    tiers = config.tiers
    has_disk = tiers.disk_tokens is None or tiers.disk_tokens >= config.block_size
    return Path(tiers.folder) if tiers.folder and has_disk else None


def _gpu_rooms(
    config: EngineConfig, model: Decoder, source: ModelSource, token_budget: int
) -> list[sizing.Room]:
    """What is left for the cache, found by running the largest steps, which also compiles the kernels.

    A pipeline's earlier stages are taken to need as much for a step as this one, which has the logits.
    """
    placement = source.placement
    device, sequences = placement.device, source.most_sequences
    blocks = -(-min(token_budget, model.max_length) // config.block_size)
    runner = source.runner_with(model, {"full": blocks, "window": blocks, "state": 1})
    gc.collect()  # an earlier engine's graphs must not be destroyed while these are captured
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_reserved(device)
    most = min(token_budget, sequences * model.max_length)
    for size in sorted({min(2**power, most) for power in range(most.bit_length() + 1)}):
        _dummy_step(runner, size, 1)
        _dummy_step(runner, size, min(size, sequences))
    runner.record_steps(token_budget)
    # The sampler's logprobs are a second copy of the logits. Scoring a prompt needs both for its own rows.
    rows = max(sequences, 2 * ROWS_AT_ONCE)
    step = torch.cuda.max_memory_reserved(device) - before + rows * model.plan.vocab_size * 4
    shapes = padded_shapes(min(token_budget, placement.kernels.most_recorded_rows), sequences)
    graphs = len(shapes) * len(model.plan.layers) * _GRAPH_BYTES_A_LAYER
    tables = sequences * model.max_length * _TABLE_BYTES_A_TOKEN

    del runner
    return [one.less((step + graphs + tables) * placement.shard.size) for one in source.rooms()]


def _dummy_step(runner: ModelRunner, tokens: int, sequences: int) -> None:
    """Runs a step of this size. Its result does not matter, so all its sequences have the same blocks."""
    sequences = max(sequences, -(-tokens // runner.model.max_length))
    lengths = [(tokens + index) // sequences for index in range(sequences)]
    spans = [TokenSpan([0] * one, list(range(runner.blocks_for(one))), 0, one) for one in lengths]
    runner.continuations(spans, [DrawParams(1, 0, 1, 0, 0)] * sequences)
