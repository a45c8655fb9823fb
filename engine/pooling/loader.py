"""Assembles the engine of an embedding or reranking model."""

from collections.abc import Iterator

import torch
from msgspec.structs import replace

from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.config import EngineConfig
from saltgate.engine.devices.placement import Placement
from saltgate.engine.errors import ModelError
from saltgate.engine.loading import sizing
from saltgate.engine.messages import ModelInfo, TierTokens
from saltgate.engine.models.decoder import Decoder
from saltgate.engine.pooling.bert import BertConfig
from saltgate.engine.pooling.causal import CausalEncoder
from saltgate.engine.pooling.core import Pooler, PoolingCore, Rows
from saltgate.engine.pooling.encoder import BertEncoder
from saltgate.engine.pooling.head import Head
from saltgate.engine.pooling.modules import Normalize
from saltgate.engine.pooling.packing import Backbone, PackedInputs
from saltgate.engine.pooling.plan import PoolingPlan, read_pooling_plan
from saltgate.engine.pooling.scheduler import InputScheduler
from saltgate.engine.pooling.tokenizer import InputTokenizer
from saltgate.engine.weights.schemes import read_scheme
from saltgate.engine.weights.store import WeightStore, weights_folder
from saltgate.engine.weights.tensors import Tensors
from saltgate.engine.weights.weights import Weights

# A query waits for the step that is running, and a CPU gains nothing from larger ones.
_CPU_TOKEN_BUDGET = 1024
_GPU_TOKEN_BUDGET = 16_384


def load_pooling_engine(
    config: EngineConfig, checkpoint: Checkpoint, tokenizer: InputTokenizer
) -> PoolingCore:
    """Puts an engine together, or raises `ModelError`. `config` is one that `pooling_config` gave."""
    plan = read_pooling_plan(checkpoint)
    length = config.max_model_len or plan.max_length
    if length <= tokenizer.special_token_count:
        raise ModelError(f"max_model_len is {length}, which the special tokens alone would fill")
    overflows = not isinstance(plan.backbone, BertConfig) and plan.backbone.overflows_float16
    # A decoder's keys and values last for one step here, so no memory is saved by quantizing them.
    unquantized_kv = replace(config, kv_cache_dtype="none")
    placement = Placement.choose(
        unquantized_kv, plan.dtype, plan.published_format, overflows_float16=overflows
    )
    usual_budget = _CPU_TOKEN_BUDGET if placement.device.type == "cpu" else _GPU_TOKEN_BUDGET
    budget = config.max_num_batched_tokens or usual_budget
    try:
        pooler = _load(
            config, checkpoint, plan, placement, tokenizer.prompt_length, length, max(budget, length)
        )
        if placement.device.type == "cuda":  # takes the largest step's memory, before other models can
            longest = [[0] * length] * min(max(1, budget // length), config.max_num_seqs)
            next(pooler(longest, [length] * len(longest), False))
    except torch.OutOfMemoryError as error:
        raise ModelError(
            "the model does not fit in the GPU's free memory; lower max_model_len or max_num_batched_tokens"
        ) from error
    result = f"embeddings of {plan.dimensions:,} dimensions" if plan.kind == "embedding" else "reranking"
    info = ModelInfo(
        max_model_len=length,
        vocab_size=plan.backbone.vocab_size,
        description=f"{placement.describe()}; {result}, inputs of up to {length:,} tokens",
        block_size=1,
        tier_sizes=TierTokens(0, 0, 0),
        longest_step_seconds=sizing.longest_step_seconds(
            plan.backbone, placement, max(budget, length), length
        ),
        weight_format=placement.weight_format,
        kind=plan.kind,
        dimensions=plan.dimensions,
    )
    normalizes = bool(plan.steps) and isinstance(plan.steps[-1], Normalize)
    scheduler = InputScheduler(budget, config.max_num_seqs, plan.layer_count)
    return PoolingCore(info, scheduler, pooler, normalizes=normalizes)


def _load(
    config: EngineConfig,
    checkpoint: Checkpoint,
    plan: PoolingPlan,
    placement: Placement,
    prompt_length: int,
    length: int,
    step_tokens: int,
) -> Pooler:
    torch.set_num_threads(placement.threads)
    architecture = BertEncoder if isinstance(plan.backbone, BertConfig) else CausalEncoder
    tensors = Tensors(checkpoint, renamed=architecture.tensor_name)
    store = WeightStore(weights_folder(config), checkpoint)
    weights = Weights(tensors, read_scheme(checkpoint), store, placement)
    backbone: Backbone
    if isinstance(plan.backbone, BertConfig):
        backbone = BertEncoder(plan.backbone, weights, placement)
    else:
        decoder = Decoder(plan.backbone, weights, placement, length, has_head=False)
        backbone = CausalEncoder(decoder, placement, step_tokens, config.max_num_seqs)
    head = Head(plan, checkpoint, tensors, prompt_length, placement.device)
    if placement.weight_format in placement.kernels.own_products:
        torch.set_num_threads(1)  # or its threads would spin on the kernels' cores after each small job

    @torch.inference_mode()
    def pooler(inputs: list[list[int]], second_starts: list[int], pauses: bool) -> Iterator[Rows | None]:
        packed = PackedInputs.of(inputs, second_starts)
        for count, states in enumerate(backbone(packed), 1):
            if count == plan.layer_count:
                yield head(states, packed).cpu().numpy()
            elif pauses:
                if placement.device.type == "cuda":  # or all layers would be queued before others' inputs
                    torch.cuda.synchronize(placement.device)
                yield None

    return pooler
