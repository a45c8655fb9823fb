"""Kimi K2's tokenizer, which is published as tiktoken's ranks, with its pattern only in Python code."""

import base64

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from saltgate.engine.checkpoints.checkpoint import TIKTOKEN_FILE, Checkpoint
from saltgate.engine.errors import ModelError
from saltgate.engine.text.token_bytes import in_byte_level_alphabet

_CLASS = "TikTokenTokenizer"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE_WORD, _AFTER_WORD = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PIECES = (
    r"\p{Han}+",
    f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_AFTER_WORD}",
    f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_AFTER_WORD}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)


def read_tiktoken_model(checkpoint: Checkpoint) -> tokenizers.Tokenizer:
    """The same tokenizer as byte-level BPE, with the added tokens of tokenizer_config.json."""
    settings = checkpoint.read_json("tokenizer_config.json")
    if (name := settings.get("tokenizer_class")) != _CLASS:
        raise ModelError(
            f"the pattern of a {TIKTOKEN_FILE} is known only for Kimi's {_CLASS}, and this is for {name}; "
            "choose a copy that has tokenizer.json"
        )
    ranks = _read_ranks(checkpoint)
    listed = {int(at): token for at, token in settings.get("added_tokens_decoder", {}).items()}
    # Ids may have no gaps, or tokens that are added later would take those of others.
    added = {
        at: listed.get(at, {"content": f"<|reserved_token_{at}|>", "special": True})
        for at in range(len(ranks), max(listed, default=0) + 1)
    }
    inner = tokenizers.Tokenizer(models.BPE(ranks, _merges(ranks), ignore_merges=True))
    inner.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex("|".join(_PIECES)), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    inner.decoder = decoders.ByteLevel()
    inner.add_tokens(
        [
            tokenizers.AddedToken(one["content"], special=one.get("special", False), normalized=False)
            for one in added.values()
        ]
    )
    return inner


def _read_ranks(checkpoint: Checkpoint) -> dict[str, int]:
    lines = filter(None, map(str.split, checkpoint.read_text(TIKTOKEN_FILE).splitlines()))
    try:
        return {in_byte_level_alphabet(base64.b64decode(token)): int(rank) for token, rank in lines}
    except ValueError as error:
        raise ModelError(f"cannot read {TIKTOKEN_FILE} in {checkpoint.folder}: {error}") from error


def _merges(ranks: dict[str, int]) -> list[tuple[str, str]]:
    """tiktoken joins any two tokens that make a third, and first those that make the one of lowest rank."""
    return [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
