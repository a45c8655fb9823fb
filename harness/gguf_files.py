"""Writes a Llama checkpoint with a byte-level tokenizer as GGUF, so that llama.cpp can serve it too."""

import json
from pathlib import Path

import gguf
from safetensors.torch import load_file
from torch import Tensor


def write_gguf(folder: Path, file: Path, *, is_random: bool = False) -> Path:
    """A model that `is_random` is kept to ASCII, since llama-server fails a reply that is not UTF-8."""
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(file, "llama")
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    _add_tokenizer(writer, folder, config["vocab_size"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = _interleaved(tensor, head_size)
        if is_random and name == "lm_head.weight":
            tensor[128:256] = 0
        writer.add_tensor(str(names.get_name(name, try_suffixes=(".weight",))), tensor.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def _interleaved(rows: Tensor, head_size: int) -> Tensor:
    """llama.cpp rotates neighbours within a head, and `transformers` its two halves."""
    return rows.reshape(-1, 2, head_size // 2, rows.shape[1]).transpose(1, 2).reshape(rows.shape)


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    tokens = {number: (f"[PAD{number}]", gguf.TokenType.UNUSED) for number in range(size)}
    tokens |= {number: (text, gguf.TokenType.NORMAL) for text, number in tokenizer["model"]["vocab"].items()}
    for added in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]] = added["content"], kind
    texts = [text for text, _ in tokens.values()]
    merges = [one if isinstance(one, str) else " ".join(one) for one in tokenizer["model"]["merges"]]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(texts)
    writer.add_token_types([kind for _, kind in tokens.values()])
    writer.add_token_merges(merges or ["\x01 \x02"])  # it wants one, and no text has this
    writer.add_bos_token_id(texts.index(settings["bos_token"]))
    writer.add_eos_token_id(texts.index(settings["eos_token"]))
    writer.add_add_bos_token(False)
    writer.add_chat_template(settings["chat_template"])
