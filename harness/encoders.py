"""Small random embedding and reranking checkpoints, in the layout that sentence-transformers reads."""

import json
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from harness.checkpoints import END, tiny_settings, write_tokenizer

WIDTH = 64
MAX_LENGTH = 128
MEAN = {"pooling_mode_mean_tokens": True}

_SPECIAL = {"cls_token": "<s>", "pad_token": "<pad>", "sep_token": "</s>", "unk_token": "<unk>"}
_LETTERS = string.ascii_letters + string.digits + string.punctuation


def write_embedder(
    folder: Path,
    *,
    family: str = "bert",
    pooling: dict[str, Any] = MEAN,
    dense: Sequence[dict[str, Any]] = (),
    normalizes: bool = True,
    text: dict[str, Any] | None = None,
    settings: dict[str, Any] | None = None,
    **config: Any,
) -> Path:
    """The dictionaries are the settings of its modules. A letter is a token."""
    _write_model(folder, AutoModel, family, config)
    after: list[tuple[str, dict[str, Any]]] = [("Pooling", {"word_embedding_dimension": WIDTH} | pooling)]
    after += [("Dense", one) for one in dense] + [("Normalize", {})] * normalizes
    modules = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (name, own) in enumerate(after, 1):
        path, kind = f"{index}_{name}", f"sentence_transformers.models.{name}"
        modules.append({"idx": index, "name": str(index), "path": path, "type": kind})
        if own:
            _write_json(folder / path / "config.json", own)
        if name == "Dense":
            _write_dense(folder / path / "model.safetensors", own)
    _write_json(folder / "modules.json", modules)
    _write_json(folder / "sentence_bert_config.json", {"max_seq_length": MAX_LENGTH} | (text or {}))
    _write_json(folder / "config_sentence_transformers.json", settings or {})
    return folder


def write_reranker(folder: Path, *, family: str = "bert", **config: Any) -> Path:
    _write_model(folder, AutoModelForSequenceClassification, family, {"num_labels": 1} | config)
    return folder


def _write_model(folder: Path, loader: Any, family: str, changes: dict[str, Any]) -> None:
    is_encoder = "bert" in family
    sizes = _encoder_settings(family) | changes if is_encoder else tiny_settings(family, **changes)
    torch.manual_seed(0)
    model = loader.from_config(AutoConfig.for_model(family, **sizes))
    for parameter in model.parameters():
        if parameter.dim() == 1:  # biases start at 0 and norms at 1, which would hide a mix-up
            parameter.data += torch.randn_like(parameter) * 0.1
    model.save_pretrained(folder)
    if is_encoder:
        _write_word_pieces(folder, has_types=family == "bert")
    else:
        _write_bytes_with_an_end(folder)


def _encoder_settings(family: str) -> dict[str, Any]:
    return {
        "vocab_size": 256,
        "hidden_size": WIDTH,
        "intermediate_size": 176,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": MAX_LENGTH + 2,
        "type_vocab_size": 2 if family == "bert" else 1,
        "pad_token_id": 1,
        "initializer_range": 0.1,
    }


def _write_word_pieces(folder: Path, *, has_types: bool) -> None:
    pieces = [*_SPECIAL.values(), *_LETTERS, *(f"##{one}" for one in _LETTERS)]
    tokenizer = Tokenizer(models.WordPiece({piece: at for at, piece in enumerate(pieces)}, unk_token="<unk>"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens(list(_SPECIAL.values()))
    pair = "<s> $A </s> $B:1 </s>:1" if has_types else "<s> $A </s> </s> $B </s>"
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", pair, [("<s>", 0), ("</s>", 2)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": MAX_LENGTH,
        "model_input_names": ["input_ids", "attention_mask"] + ["token_type_ids"] * has_types,
    }
    _write_json(folder / "tokenizer_config.json", settings | _SPECIAL)


def _write_bytes_with_an_end(folder: Path) -> None:
    tokenizer = Tokenizer.from_file(str(write_tokenizer(folder) / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(
        "$A <|end|>", "$A $B <|end|>", [("<|end|>", END)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>", "pad_token": "<|done|>"}
    _write_json(folder / "tokenizer_config.json", settings)


def _write_dense(file: Path, settings: dict[str, Any]) -> None:
    shape = settings["out_features"], settings["in_features"]
    tensors = {"linear.weight": torch.randn(shape) * 0.1}
    if settings.get("bias", True):
        tensors["linear.bias"] = torch.randn(shape[0]) * 0.1
    if settings.get("use_residual") and shape[0] != shape[1]:
        tensors["residual.weight"] = torch.randn(shape) * 0.1
    save_file(tensors, file)


def _write_json(file: Path, content: object) -> None:
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(content))
