"""The families that can be served, by config.json's `model_type`."""

from dataclasses import replace

import msgspec

from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.checkpoints.modules import ENCODER_TYPES
from saltgate.engine.errors import ModelError
from saltgate.engine.models.config import DecoderConfig, Json
from saltgate.engine.models.families.deepseek import DeepseekV3, Glm4MoeLite
from saltgate.engine.models.families.gemma3 import Gemma3
from saltgate.engine.models.families.gemma4 import Gemma4, Gemma4Unified
from saltgate.engine.models.families.glm4_moe import Glm4Moe
from saltgate.engine.models.families.gpt_oss import GptOss
from saltgate.engine.models.families.granite import Granite, GraniteMoe
from saltgate.engine.models.families.llama import Llama
from saltgate.engine.models.families.ministral3 import Ministral3
from saltgate.engine.models.families.mistral import Mistral, Mixtral
from saltgate.engine.models.families.qwen import Qwen2, Qwen3, Qwen3Moe
from saltgate.engine.models.families.qwen3_5 import Qwen35, Qwen35Moe
from saltgate.engine.models.families.qwen_vl import Qwen3Vl, Qwen3VlMoe, Qwen25Vl
from saltgate.engine.models.families.smollm3 import SmolLm3
from saltgate.engine.models.plan import ModelPlan
from saltgate.engine.vision.families import usable_vision_plan
from saltgate.engine.weights.schemes import read_scheme

FAMILIES: dict[str, type[DecoderConfig]] = {
    "deepseek_v3": DeepseekV3,
    "gemma3_text": Gemma3,
    "gemma4_text": Gemma4,
    "gemma4_unified_text": Gemma4Unified,
    "glm4_moe": Glm4Moe,
    "glm4_moe_lite": Glm4MoeLite,
    "gpt_oss": GptOss,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "kimi_k2": DeepseekV3,
    "llama": Llama,
    "ministral3": Ministral3,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "qwen2": Qwen2,
    "qwen2_5_vl": Qwen25Vl,  # as published, with the text model's settings at the top
    "qwen2_5_vl_text": Qwen25Vl,
    "qwen3": Qwen3,
    "qwen3_5_moe_text": Qwen35Moe,
    "qwen3_5_text": Qwen35,
    "qwen3_moe": Qwen3Moe,
    "qwen3_vl_moe_text": Qwen3VlMoe,
    "qwen3_vl_text": Qwen3Vl,
    "smollm3": SmolLm3,
}
# They take images too. `engine.vision.families` has those whose towers are served.
_WITH_TEXT_MODEL = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "idefics3": "llama",
    "kimi_k25": "kimi_k2",
    "mistral3": "mistral",
    "qwen2_5_vl": "qwen2_5_vl_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
}
_NULL_IS_A_VALUE = {
    "sliding_window",
    "num_key_value_heads",
    "q_lora_rank",
    "norm_topk_prob",
    "rope_interleave",
}


def locate_model(model: str, *, weights: bool = True) -> Checkpoint:
    """Finds or downloads a model that generates. Any other is refused before its weights are fetched."""
    return Checkpoint.locate(model, weights=weights, check=check_generator)


def check_generator(checkpoint: Checkpoint) -> None:
    if (kind := checkpoint.kind) != "generation":
        raise ModelError(f"{checkpoint.name} is a model for {kind}, and this needs one that generates text")
    read_plan(checkpoint)
    read_scheme(checkpoint)
    checkpoint.require(checkpoint.tokenizer_file)


def read_plan(checkpoint: Checkpoint) -> ModelPlan:
    checkpoint.require(checkpoint.folder / "config.json")
    given = _text_config(checkpoint.read_json("config.json"))
    if not (family := FAMILIES.get(str(model_type := given.get("model_type")))):
        known = ", ".join(sorted([*FAMILIES, *_WITH_TEXT_MODEL, *ENCODER_TYPES]))
        raise ModelError(
            f"model_type {model_type!r} is not supported, and a checkpoint's own code is never run; choose a "
            f"model of type {known}, or serve this one as an --upstream"
        )
    try:
        plan = msgspec.convert(family.normalized(given), family).plan()
    except (msgspec.ValidationError, ValueError) as error:
        raise ModelError(
            f"config.json in {checkpoint.folder} is not supported: {error}; correct that, or choose "
            "another model"
        ) from error
    return replace(plan, vision=usable_vision_plan(checkpoint))


def _text_config(config: Json) -> Json:
    given = _without_nulls(config)
    text_type, inner = _WITH_TEXT_MODEL.get(str(given.get("model_type"))), given.get("text_config")
    if not (text_type and isinstance(inner, dict)):
        return given
    shared = {name: given[name] for name in ("dtype", "torch_dtype", "tie_word_embeddings") if name in given}
    if inner.get("tie_word_embeddings"):  # some releases of transformers set it only there
        shared["tie_word_embeddings"] = True
    return {"model_type": text_type} | _without_nulls(inner) | shared


def _without_nulls(config: Json) -> Json:
    return {name: value for name, value in config.items() if value is not None or name in _NULL_IS_A_VALUE}
