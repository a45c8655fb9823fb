import torch

from engine import sizing
from engine.cache.pool import BlockPool
from engine.checkpoint import Checkpoint
from engine.config import EngineConfig
from engine.core import EngineCore
from engine.errors import ModelError
from engine.messages import ModelInfo
from engine.models.config import LlamaConfig
from engine.models.llama import Llama
from engine.models.weights import Weights
from engine.placement import Placement
from engine.runner import ModelRunner
from engine.sampling.plan import GenerationDefaults
from engine.scheduler.scheduler import Scheduler
from engine.text.tokenizer import Tokenizer


def load_engine(config: EngineConfig) -> EngineCore:
    """Put an engine together, or raise `ModelError`."""
    try:
        return _assemble(config)
    except torch.OutOfMemoryError as error:
        raise ModelError(
            "the model does not fit in the GPU's free memory; try --quantization int8"
        ) from error


def _assemble(config: EngineConfig) -> EngineCore:
    # The cheap checks come before the weights are read.
    checkpoint = Checkpoint.locate(config.model)
    model_config = LlamaConfig.load(checkpoint)
    tokenizer = Tokenizer(checkpoint)
    defaults = GenerationDefaults.load(checkpoint, tokenizer.eos_token_id)
    context = sizing.wanted_context(config, model_config)
    placement = Placement.choose(config, model_config.dtype)

    torch.set_num_threads(placement.threads)
    model = Llama(model_config, Weights(checkpoint, placement), placement, context)
    if placement.quantization == "int8" and placement.kernels.has_own_threads:
        # Torch has only small jobs left, after which its threads would spin on the kernels' cores.
        torch.set_num_threads(1)

    pool = BlockPool(sizing.block_count(config, model_config, placement), config.block_size)
    cache_tokens = pool.block_count * pool.block_size
    context = min(context, cache_tokens)
    info = ModelInfo(
        max_model_len=context,
        vocab_size=min(model_config.vocab_size, tokenizer.vocab_size),
        description=f"{placement.describe()}; context {context:,} tokens, KV cache {cache_tokens:,}",
    )
    return EngineCore(
        info=info,
        identity=f"{checkpoint.folder} {placement.dtype} {placement.quantization}".encode(),
        tokenizer=tokenizer,
        defaults=defaults,
        scheduler=Scheduler(
            pool, token_budget=sizing.token_budget(config, placement), max_running=config.max_num_seqs
        ),
        runner=ModelRunner(
            model,
            placement,
            block_count=pool.block_count,
            block_size=pool.block_size,
            vocab_size=info.vocab_size,
        ),
    )
