"""How many KV blocks each tier gets, and how long a context they allow."""

from engine import gpu_memory, machine
from engine.config import EngineConfig
from engine.errors import ModelError
from engine.formats.kv import head_bytes
from engine.models.config import LlamaConfig
from engine.models.llama import Llama
from engine.placement import Placement

_SHARE_OF_FREE_RAM = 0.5  # the rest is for the gateway, the database and the page cache
_RAM_TIER_SHARE = 0.1
_DISK_TIER_SHARE = 0.25


def token_budget(config: EngineConfig, placement: Placement) -> int:
    # Every running stream waits for the whole step, and a CPU needs far longer for each token in it.
    return config.max_num_batched_tokens or (256 if placement.device.type == "cpu" else 4096)


def wanted_context(config: EngineConfig, model: LlamaConfig) -> int:
    if (config.max_model_len or 0) > model.max_position_embeddings:
        raise ModelError(
            f"max_model_len is {config.max_model_len}, but the model has only "
            f"{model.max_position_embeddings} positions"
        )
    return config.max_model_len or model.max_position_embeddings


def kv_bytes(model: LlamaConfig, placement: Placement) -> int:
    """For one token."""
    head = sum(head_bytes(model.head_size, dtype) for dtype in placement.kv_types)
    return model.num_hidden_layers * model.kv_heads * head


def block_count(config: EngineConfig, model: Llama, placement: Placement, drafter_bytes: int) -> int:
    token_bytes = kv_bytes(model.config, placement) + drafter_bytes
    if placement.device.type == "cuda":
        room = share = gpu_memory.room_for_cache(config, model, placement, token_budget(config, placement))
    else:
        room = machine.free_memory()
        share = int(room * _SHARE_OF_FREE_RAM * config.memory_share)

    if config.kv_cache_tokens is None:
        tokens = min(share // token_bytes, config.max_num_seqs * model.config.max_position_embeddings)
    elif config.kv_cache_tokens * token_bytes <= room:
        tokens = config.kv_cache_tokens
    else:
        raise ModelError(
            f"kv_cache_tokens is {config.kv_cache_tokens}, but free memory holds only "
            f"{max(room, 0) // token_bytes} tokens"
        )

    blocks = tokens // config.block_size
    # One sequence of full length must fit, or it could never finish.
    needed = config.max_model_len or config.block_size
    if blocks * config.block_size < needed:
        raise ModelError(
            f"the KV cache holds {max(blocks, 0) * config.block_size} tokens in whole blocks, but one "
            f"request may need {needed}; raise kv_cache_tokens, free memory or lower max_model_len"
        )
    return blocks


def ram_blocks(config: EngineConfig, block_bytes: int) -> int:
    fitting, asked = machine.free_memory() // block_bytes, config.tiers.ram_tokens
    if asked is None:
        return int(fitting * _RAM_TIER_SHARE * config.memory_share)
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
