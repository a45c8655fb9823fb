"""The tokens with which a model writes a text in the middle of a reply."""

from saltgate.engine.text.tokenizer import Tokenizer


def tokens_within_reply(text: str, tokenizer: Tokenizer) -> list[int]:
    """Tokenizes `text` without the space that some tokenizers put before whatever they are given."""
    if tokenizer.drops_first_space:
        line_break, both = tokenizer.encode_reply("\n"), tokenizer.encode_reply("\n" + text)
        if both[: len(line_break)] == line_break:
            return both[len(line_break) :]
    return tokenizer.encode_reply(text)
