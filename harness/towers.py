"""Small random checkpoints with Gemma 3's and Qwen's towers, and `transformers`' processors for them."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from harness.checkpoints import END, VOCAB_SIZE, tiny_settings, write_tokenizer

START_OF_IMAGE, IMAGE, END_OF_IMAGE = range(VOCAB_SIZE, VOCAB_SIZE + 3)
_GEMMA_TOKENS = {
    "boi_token": "<start_of_image>",
    "image_token": "<image_soft_token>",
    "eoi_token": "<end_of_image>",
}
_QWEN_TOKENS = {
    "vision_start_token": "<|vision_start|>",
    "image_token": "<|image_pad|>",
    "vision_end_token": "<|vision_end|>",
}
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|turn|>{{ message.role }}:"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text | trim }}{% endif %}{% endfor %}{% endif %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
)
_QWEN_IDS = {
    "vision_start_token_id": START_OF_IMAGE,
    "image_token_id": IMAGE,
    "vision_end_token_id": END_OF_IMAGE,
}
_QWEN_TOWER = {
    "depth": 3,
    "hidden_size": 48,
    "intermediate_size": 76,  # as the published 3,420, not a multiple of 8
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": 64,
    "initializer_range": 0.1,
}
# A small theta, so that every pair of channels tells a row from a column.
_ROPE = {"rope_type": "default", "rope_theta": 50.0}
TOWERS: dict[str, dict[str, Any]] = {
    "gemma3": {
        "text_config": tiny_settings("gemma3_text"),
        "vision_config": {
            "num_hidden_layers": 2,
            "hidden_size": 48,
            "intermediate_size": 72,
            "num_attention_heads": 2,
            "patch_size": 4,
            "image_size": 48,
            "vision_use_head": False,
        },
        "mm_tokens_per_image": 36,  # more than a block, and than the window
        "boi_token_index": START_OF_IMAGE,
        "image_token_index": IMAGE,
        "eoi_token_index": END_OF_IMAGE,
    },
    "qwen3_5": {
        "text_config": tiny_settings(
            "qwen3_5_text", rope_parameters=_ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
        ),
        "vision_config": _QWEN_TOWER | {"num_position_embeddings": 49},
        **_QWEN_IDS,
    },
    "qwen3_vl": {
        "text_config": tiny_settings(
            "qwen3", num_hidden_layers=3, rope_parameters=_ROPE | {"mrope_section": [6, 5, 5]}
        ),
        "vision_config": _QWEN_TOWER | {"num_position_embeddings": 49, "deepstack_visual_indexes": [0, 1]},
        **_QWEN_IDS,
    },
    "qwen2_5_vl": {
        "text_config": tiny_settings("qwen2", rope_parameters=_ROPE | {"mrope_section": [2, 3, 3]}),
        "vision_config": _QWEN_TOWER | {"window_size": 24, "fullatt_block_indexes": [1]},
        **_QWEN_IDS,
    },
}
# These have one of the above's tower before a mixture of experts, so they need fewer tests.
KINDRED_TOWERS: dict[str, dict[str, Any]] = {
    f"{dense}_moe": TOWERS[dense] | {"text_config": tiny_settings(mixture) | TOWERS[dense]["text_config"]}
    for dense, mixture in [("qwen3_5", "qwen3_5_moe_text"), ("qwen3_vl", "qwen3_moe")]
}
_GEMMA_PIXELS = {"size": {"height": 48, "width": 48}}
_QWEN_PIXELS = {"patch_size": 4, "size": {"shortest_edge": 16 * 16, "longest_edge": 64 * 64}}


def write_tower_checkpoint(folder: Path, family: str, **pixel_settings: Any) -> Path:
    """Writes a model of one of the `TOWERS`. `pixel_settings` change its image processor's."""
    torch.manual_seed(0)
    settings = json.loads(
        json.dumps((TOWERS | KINDRED_TOWERS)[family])
    )  # transformers changes what it is given
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **settings))
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 or not parameter.any():  # biases, norms and Gemma's projection start even
            parameter.data += torch.randn_like(parameter) * 0.1
        if name.endswith("A_log"):  # or the state would forget an image within a few tokens
            parameter.data -= 5
    model.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": END}))
    is_gemma = family == "gemma3"
    start, *others = (_GEMMA_TOKENS if is_gemma else _QWEN_TOKENS).values()
    write_tokenizer(
        folder, template=_TEMPLATE.replace("IMAGE", start if is_gemma else start + "".join(others))
    )
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([start, *others])
    tokenizer.save(str(folder / "tokenizer.json"))
    _image_processor(family)(
        **(_GEMMA_PIXELS if is_gemma else _QWEN_PIXELS) | pixel_settings
    ).save_pretrained(folder)
    return folder


def oracle_processor(folder: Path, family: str) -> Any:
    """`transformers`' processor for such a checkpoint, on Pillow."""
    is_gemma = family == "gemma3"
    tokens = _GEMMA_TOKENS if is_gemma else _QWEN_TOKENS
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, extra_special_tokens=tokens)
    parts = _image_processor(family).from_pretrained(folder), tokenizer
    if is_gemma:
        length = TOWERS[family]["mm_tokens_per_image"]
        return transformers.Gemma3Processor(*parts, tokenizer.chat_template, length)
    kind = transformers.Qwen2_5_VLProcessor if family == "qwen2_5_vl" else transformers.Qwen3VLProcessor
    # Its processor of videos needs torchvision.
    without_video = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    return without_video(*parts, chat_template=tokenizer.chat_template)


def _image_processor(family: str) -> Any:
    return (
        transformers.Gemma3ImageProcessorPil if family == "gemma3" else transformers.Qwen2VLImageProcessorPil
    )
