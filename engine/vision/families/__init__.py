"""The families that take images, by config.json's `model_type`."""

from collections.abc import Callable
from contextlib import suppress

import msgspec

from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.errors import ModelError
from saltgate.engine.vision.families import gemma3, idefics3, qwen
from saltgate.engine.vision.plan import VisionPlan
from saltgate.engine.vision.settings import Json

FAMILIES: dict[str, Callable[[Json, Json], VisionPlan]] = {
    "gemma3": gemma3.plan,
    "idefics3": idefics3.plan,
    "qwen2_5_vl": qwen.plan_qwen2_5_vl,
    "qwen3_5": qwen.plan_qwen3_5,
    "qwen3_5_moe": qwen.plan_qwen3_5,
    "qwen3_vl": qwen.plan_qwen3_vl,
    "qwen3_vl_moe": qwen.plan_qwen3_vl,
}
"""Each makes a plan from config.json and the processor's settings, or raises `ValueError`."""


def usable_vision_plan(checkpoint: Checkpoint) -> VisionPlan | None:
    """The plan, or `None` if the checkpoint can serve only text, for whatever reason."""
    with suppress(ModelError):
        return read_vision_plan(checkpoint)
    return None


def read_vision_plan(checkpoint: Checkpoint) -> VisionPlan | None:
    """How the checkpoint takes images, or `None` if its family takes none. Raises `ModelError`."""
    config = checkpoint.read_json("config.json")
    if not (family := FAMILIES.get(str(config.get("model_type")))):
        if config.get("vision_config"):
            raise ModelError(f"the vision tower of {config.get('model_type')} is not supported")
        return None
    try:
        return family(_without_nulls(config), _without_nulls(_processor_settings(checkpoint)))
    except (msgspec.ValidationError, ValueError) as error:
        raise ModelError(str(error)) from error


def _processor_settings(checkpoint: Checkpoint) -> Json:
    """The processor's settings with its image processor's, which had their own file before transformers 5."""
    outer = checkpoint.read_json("processor_config.json")
    if not (inner := outer.get("image_processor") or checkpoint.read_json("preprocessor_config.json")):
        raise ValueError(f"{checkpoint.folder} has no preprocessor_config.json; download that too")
    return outer | msgspec.convert(inner, Json)


def _without_nulls(config: Json) -> Json:
    given = {name: value for name, value in config.items() if value is not None}
    return {name: _without_nulls(one) if isinstance(one, dict) else one for name, one in given.items()}
