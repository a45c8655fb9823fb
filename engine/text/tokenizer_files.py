"""Reads a checkpoint's tokenizer, and what its other files say about its tokens."""

import tokenizers

from saltgate.engine.checkpoints.checkpoint import TIKTOKEN_FILE, Checkpoint
from saltgate.engine.errors import ModelError
from saltgate.engine.text.tiktoken_model import read_tiktoken_model


def load_tokenizer(checkpoint: Checkpoint) -> tokenizers.Tokenizer:
    if checkpoint.tokenizer_file.name == TIKTOKEN_FILE:
        return read_tiktoken_model(checkpoint)
    text = checkpoint.read_text("tokenizer.json")
    try:
        inner = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the only type that the library raises
        raise ModelError(f"cannot read tokenizer.json in {checkpoint.folder}: {error}") from error
    inner.no_truncation()
    inner.no_padding()
    return inner


def special_tokens_around_text(inner: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """The tokens that the tokenizer puts before a plain prompt, and those after it."""
    probe = inner.encode("a")
    own = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None]
    return (probe.ids[: own[0]], probe.ids[own[-1] + 1 :]) if own else (probe.ids, [])


def embedded_tokens(checkpoint: Checkpoint) -> float:
    config = checkpoint.read_json("config.json")
    return float((config.get("text_config") or config).get("vocab_size") or "inf")


def named_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    """`bos_token`, `eos_token` and the like, as templates refer to them."""
    settings = checkpoint.read_json("special_tokens_map.json") | checkpoint.read_json("tokenizer_config.json")
    return {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in settings.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
