"""How much of a GPU is left for the KV cache, found by running the largest step."""

import torch

from engine.config import EngineConfig
from engine.kernels.layout import Draw
from engine.models.decoder import Decoder
from engine.runner import ModelRunner
from engine.source import ModelSource
from engine.spans import Span

_GRAPH_BYTES_A_LAYER = 128 * 1024  # that the driver takes for each recorded size


def room_for_cache(config: EngineConfig, model: Decoder, source: ModelSource, token_budget: int) -> int:
    """In bytes, on all ranks. Its steps also compile the kernels, so that no request waits for that."""
    placement = source.placement
    device, sequences = placement.device, min(config.max_num_seqs, token_budget)
    blocks = -(-min(token_budget, model.max_length) // config.block_size)
    runner = source.runner_with(model, {"full": blocks, "window": blocks, "state": 1})
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_reserved(device)
    for size in sorted({min(2**power, token_budget) for power in range(token_budget.bit_length() + 1)}):
        _rehearse(runner, size, 1)
        _rehearse(runner, size, min(size, sequences))
    # The sampler's logprobs are a second copy of the logits.
    step = torch.cuda.max_memory_reserved(device) - before + sequences * model.plan.vocab_size * 4
    graphs = min(sequences, placement.kernels.most_recorded_rows) * len(model.plan.layers)

    del runner
    return (source.spare_gpu_bytes() - step - graphs * _GRAPH_BYTES_A_LAYER) * placement.shard.size


def _rehearse(runner: ModelRunner, tokens: int, sequences: int) -> None:
    """What is computed does not matter, so all the sequences have the same blocks."""
    sequences = max(sequences, -(-tokens // runner.model.max_length))
    lengths = [(tokens + index) // sequences for index in range(sequences)]
    spans = [Span([0] * one, list(range(runner.blocks_for(one))), 0, one) for one in lengths]
    runner.continuations(spans, [Draw(1, 0, 1, 0, 0)] * sequences)
