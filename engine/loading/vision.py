"""Loads a model's vision tower. A model whose tower cannot be had still serves text."""

import logging
from dataclasses import replace

import torch

from saltgate.engine.errors import ModelError
from saltgate.engine.loading import sizing
from saltgate.engine.loading.source import ModelSource
from saltgate.engine.messages import UNSETTLED_TOKENS
from saltgate.engine.models.plan import ModelPlan
from saltgate.engine.runtime.tower_runner import TowerRunner
from saltgate.engine.scheduler.image_memory import ImageTails, PixelMemory
from saltgate.engine.scheduler.images import ImageResources
from saltgate.engine.vision.families import read_vision_plan
from saltgate.engine.vision.plan import VisionPlan
from saltgate.engine.vision.towers import TOWERS
from saltgate.engine.vision.towers.base import TowerBuilder

_log = logging.getLogger(__name__)


def load_tower(source: ModelSource) -> TowerRunner | None:
    """Call it before the text model is loaded, as it takes the tower only if there is room for both."""
    try:
        vision = read_vision_plan(source.checkpoint)
        return _load(source, vision) if vision else None
    except ModelError as error:
        _log.warning("%s is served without images: %s", source.checkpoint.name, error)
        return None


def image_resources(plan: ModelPlan, block_size: int) -> ImageResources:
    assert plan.vision
    layer_weights = plan.active_weights - plan.hidden_size * plan.vocab_size  # few prompt tokens get logits
    tails = ImageTails(block_size + UNSETTLED_TOKENS, plan.vision)
    return ImageResources(plan.vision, layer_weights, PixelMemory(plan.vision), tails)


def _load(source: ModelSource, vision: VisionPlan) -> TowerRunner:
    if not source.tokenizer.takes_images:
        raise ModelError(f"it has no chat template, or its tokenizer lacks {vision.processor.token}")
    if vision.tower.output_size % source.plan.hidden_size:
        raise ModelError("its tower's embeddings do not have the text model's hidden size")
    kind = TOWERS[type(vision.tower)]
    if not (
        root := next((one for one, name in kind.roots.items() if f"{one}.{name}" in source.tensors), None)
    ):
        raise ModelError("it has no weights for a vision tower")
    placement = source.placement
    sizing.check_images_fit(
        source.own_plan.sharded(placement.shard), vision, placement, source.offloaded_bytes
    )
    # Nothing calibrates a tower, so it is never narrower than int8.
    placement = replace(placement, quantization="none" if placement.quantization == "none" else "int8")
    torch.set_num_threads(placement.threads)
    tower = kind(vision.tower, TowerBuilder(source.weights_for(placement), placement), root)
    return TowerRunner(tower, vision.tower.normalization, placement)
