"""Finds, sizes and loads a checkpoint's own layer for multi-token prediction."""

from dataclasses import replace
from pathlib import Path

from saltgate.engine.cache.kinds import CacheKind
from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.config import EngineConfig
from saltgate.engine.devices.placement import Placement
from saltgate.engine.errors import ModelError
from saltgate.engine.loading import sizing
from saltgate.engine.loading.heads import head_block_bytes, head_placement
from saltgate.engine.loading.source import ModelSource
from saltgate.engine.models.decoder import Decoder
from saltgate.engine.models.heads.mtp import MtpHead
from saltgate.engine.models.plan import ModelPlan
from saltgate.engine.weights.schemes import read_scheme
from saltgate.engine.weights.tensors import Tensors
from saltgate.engine.weights.weights import Weights

_LEAST_CACHE_LEFT = 2 / 3  # of the tokens that the KV cache would hold without the layer
_BUSY_STREAMS = 16  # so many leave a step no room for drafts
_STATES_A_STREAM = 4  # its own, one for a snapshot, and those that its drafts take


def check_predicts(checkpoint: Checkpoint, plan: ModelPlan) -> None:
    """Raises `ModelError` unless the checkpoint has the layer, as far as the files that are here can tell."""
    if not plan.prediction:
        raise ModelError(
            f"speculative is mtp, but the config of {checkpoint.name} has no layer for multi-token "
            "prediction that can draft. That takes DeepSeek V3, GLM-4 or Qwen3.5, with "
            "num_nextn_predict_layers or mtp_num_hidden_layers above 0 and without "
            "mtp_use_dedicated_embeddings; use suffix, or a draft model"
        )
    if not _files(checkpoint, plan):
        raise ModelError(
            f"speculative is mtp, but {checkpoint.name} has no tensor {plan.prediction.projection}.weight; "
            "choose a copy that has kept its layer for multi-token prediction, or leave the setting out"
        )


def prediction_needs(plan: ModelPlan, target: Placement, block_size: int) -> tuple[int, int]:
    """The bytes of the layer's weights, and those that it keeps for each block of the KV cache."""
    assert plan.prediction
    own, placement = plan.of_head(plan.prediction.layer), _placement(target)
    float_bytes = target.dtype.itemsize
    layer = replace(own, vocab_size=0).weight_bytes(placement.quantization, float_bytes, placement.published)
    projection = 2 * plan.hidden_size**2 * (float_bytes if placement.quantization == "none" else 1)
    return layer + projection, head_block_bytes(own, block_size, placement)


def predicts_by_default(config: EngineConfig, target: ModelSource) -> bool:
    """Whether to use the layer unasked: where it has measured as a gain, and memory is to spare.

    The `target` must be loaded.
    """
    placement = target.placement
    is_open = not (config.speculative or config.draft_model)
    is_measured = placement.weight_format in placement.kernels.own_products and placement.device.type == "cpu"
    is_whole = config.tensor_parallel_size == config.pipeline_parallel_size == 1 and not config.cpu_offload_gb
    if not (is_open and is_measured and is_whole) or config.weight_bytes_to_come:
        return False
    return bool(_files(target.checkpoint, target.plan)) and _has_room(config, target)


def load_prediction(target: ModelSource, model: Decoder) -> MtpHead:
    """Fetches any files that hold only the layer. It is quantized at each start, being one layer of many."""
    checkpoint, placement = target.checkpoint, _placement(target.placement)
    check_predicts(checkpoint, target.plan)
    checkpoint.fetch(files := _files(checkpoint, target.plan))
    weights = Weights(Tensors(checkpoint, files=files), read_scheme(checkpoint), None, placement)
    with placement.kernels.loading():
        return MtpHead(model, weights, placement)


def _files(checkpoint: Checkpoint, plan: ModelPlan) -> list[Path]:
    """Those that hold the layer. There are none if the model has no such layer, or this copy lacks it."""
    if not ((own := plan.prediction) and checkpoint.files_with(f"{own.projection}.")):
        return []
    parts = own.name, own.embedding_norm, own.state_norm, own.projection, own.final_norm
    return checkpoint.files_with(*(f"{one}." for one in parts))


def _has_room(config: EngineConfig, target: ModelSource) -> bool:
    """Whether it would leave the whole context, most of the KV cache, and running states for drafts."""
    weights, block_bytes = prediction_needs(target.plan, target.placement, config.block_size)
    room = sizing.room_in_ram(config, target.page_bytes)

    def page_counts(left: sizing.Room, more_bytes: int) -> dict[CacheKind, int]:
        sizer = sizing.PoolSizer(config, target.plan, target.placement, target.page_bytes, more_bytes)
        return sizer.page_counts([left])

    try:  # the weights count twice, to leave room for quantizing them and for running them
        without, with_it = page_counts(room, 0), page_counts(room.less(2 * weights), block_bytes)
    except ModelError:
        return False
    before, after = (counts["full"] * config.block_size for counts in (without, with_it))
    states = _STATES_A_STREAM * min(config.max_num_seqs, _BUSY_STREAMS)
    keeps_context = after >= min(target.context, before)
    return keeps_context and after >= before * _LEAST_CACHE_LEFT and with_it.get("state", states) >= states


def _placement(target: Placement) -> Placement:
    """A head's, in which matrices stay as they were published if the target's do."""
    return replace(head_placement(target), published=target.published)
