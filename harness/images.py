"""Pictures that are drawn here, and Idefics3 as a small random checkpoint, with `transformers`' answers."""

import io
import json
import random
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image, ImageDraw
from tokenizers import Tokenizer

from harness.checkpoints import END, VOCAB_SIZE, tiny_settings, write_tokenizer

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

TILE_TOKENS = 36
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|turn|>{{ message.role }}:{% for part in message.content %}"
    "{% if part.type == 'image' %}<image>{% else %}{{ part.text }}{% endif %}{% endfor %}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
)


def write_idefics3(folder: Path) -> Path:
    """An image is up to 2 by 2 tiles and the whole, each of `TILE_TOKENS`. The template needs parts."""
    torch.manual_seed(0)
    tower = {"num_hidden_layers": 3, "hidden_size": 48, "intermediate_size": 72, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        text_config=tiny_settings("llama", model_type="llama", vocab_size=VOCAB_SIZE + 8, pad_token_id=0),
        vision_config=tower | {"patch_size": 4, "image_size": 48},
        image_token_id=VOCAB_SIZE,
        pad_token_id=0,
    )
    model = transformers.Idefics3ForConditionalGeneration(config)
    for parameter in model.parameters():  # biases and norms start even, which would hide a mix-up
        parameter.data += torch.randn_like(parameter) * 0.1
    model.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": END}))
    tokenizer = Tokenizer.from_file(str(write_tokenizer(folder, template=_TEMPLATE) / "tokenizer.json"))
    places = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    around = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    tokenizer.add_special_tokens(["<image>", *around, *places])
    tokenizer.save(str(folder / "tokenizer.json"))
    sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 48}}
    (folder / "preprocessor_config.json").write_text(json.dumps(sizes))
    (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": TILE_TOKENS}))
    return folder


class Oracle:
    """`transformers`' Idefics3 in float32, with its processor on Pillow."""

    def __init__(self, folder: Path, **pixel_settings: Any) -> None:
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        pixels = transformers.Idefics3ImageProcessorPil.from_pretrained(folder, **pixel_settings)
        length = json.loads((folder / "processor_config.json").read_text())["image_seq_len"]
        self._processor = transformers.Idefics3Processor(pixels, tokenizer, length, tokenizer.chat_template)
        self._model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)

    def greedy(
        self, messages: list[Any], images: list[Image.Image], count: int
    ) -> tuple[list[int], list[int]]:
        """The prompt's tokens, and the reply's."""
        text = self._processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = self._processor(text=text, images=[images], return_tensors="pt")
        prompt = inputs["input_ids"][0].tolist()
        whole = self._model.generate(**inputs, max_new_tokens=count, do_sample=False, pad_token_id=0)
        return prompt, whole[0, len(prompt) :].tolist()


def shapes(width: int, height: int, seed: int = 0) -> Image.Image:
    """A few coloured shapes on a coloured ground."""
    chance = random.Random(seed)
    ground, *colours = chance.sample(["red", "green", "blue", "yellow", "black", "white", "orange"], 4)
    draw = ImageDraw.Draw(image := Image.new("RGB", (width, height), ground))
    for colour in colours:
        left, top = chance.uniform(0, 0.6 * width), chance.uniform(0, 0.6 * height)
        box = left, top, left + chance.uniform(0.2, 0.4) * width, top + chance.uniform(0.2, 0.4) * height
        chance.choice([draw.ellipse, draw.rectangle])(box, fill=colour)
    return image


def file_of(image: Image.Image, kind: str = "PNG", **options: Any) -> bytes:
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def question(*parts: object) -> dict[str, Any]:
    """A user's message for `LLM.chat`, of texts and images."""
    kinds = ["text" if isinstance(part, str) else "image" for part in parts]
    return {
        "role": "user",
        "content": [{"type": kind, kind: part} for kind, part in zip(kinds, parts, strict=True)],
    }
