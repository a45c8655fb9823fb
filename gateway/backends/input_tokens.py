"""From an encoder's inputs to token ids, for the engine and for an upstream whose tokenizer is known."""

from collections.abc import Sequence
from typing import cast

from saltgate.engine.pooling.tokenizer import InputTokenizer
from saltgate.gateway.backends.interface import Rendered
from saltgate.gateway.encoding import MAX_TOKENS, EncoderInputs, Encoding, Input
from saltgate.gateway.errors import invalid


def tokenize_inputs(
    inputs: Sequence[Input], encoding: Encoding, tokenizer: InputTokenizer, context: int
) -> Rendered:
    """That can take a while, so call it off the event loop."""
    limit, truncate = min(encoding.most_tokens or context, context), bool(encoding.truncation)
    if limit <= (special := tokenizer.special_token_count):
        message = f"'truncate_prompt_tokens' must leave room beside this model's {special} special tokens."
        raise invalid("truncate_prompt_tokens", message)
    texts, second_starts = cast(Sequence[str], inputs), list[int]()
    if encoding.query is not None:
        ids, second_starts = tokenizer.pairs(
            encoding.query,
            texts,
            limit,
            truncate=truncate,
            most_of_a_document=encoding.most_document_tokens,
            most_in_all=MAX_TOKENS,
        )
    elif isinstance(inputs[0], str):
        ids = tokenizer.texts(texts, limit, truncate=truncate, most_in_all=MAX_TOKENS)
    else:  # a body cannot hold too many
        ids = tokenizer.token_ids(cast(Sequence[list[int]], inputs), limit, truncate=truncate)
    return Rendered(EncoderInputs(encoding, ids, second_starts), sum(map(len, ids)))
