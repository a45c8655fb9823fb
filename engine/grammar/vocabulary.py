"""A model's tokens, indexed for grammars."""

from collections.abc import Collection, Sequence

import numpy as np
from llguidance import LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from saltgate.engine.text.tokenizer import Tokenizer

MOST_DIGITS = 40  # in a row; an integer of 128 bits has 39

_DIGITS = b"0123456789"


class DigitLimit:
    """Bounds the digits of a JSON number, since a model that has written many tends to go on for ever."""

    def __init__(self, tokens: Sequence[bytes]) -> None:
        self._tokens = tokens
        self._begins_with_one = np.array([token[:1].isdigit() for token in tokens])
        self._only_in_text = np.array([token in (b'"', b"x") for token in tokens])

    def run_after(self, run: int, token_id: int) -> int:
        """How many digits the reply ends in, if it ended in `run` before this token."""
        token = self._tokens[token_id]
        return run + len(token) if token.isdigit() else len(token) - len(token.rstrip(_DIGITS))

    def bounded(self, banned: NDArray[np.bool_], run: int) -> NDArray[np.bool_]:
        """Bans more digits after too long a `run`, unless they are text or the schema allows nothing else."""
        if run < MOST_DIGITS or not banned[self._only_in_text].all():
            return banned
        return banned if (stricter := banned | self._begins_with_one).all() else stricter


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, size: int, end_token_ids: Collection[int]) -> None:
        wrapped = _GuidanceTokenizer(tokenizer, size, end_token_ids)
        self.size = size
        self.control_token_ids = np.array(sorted({*wrapped.special_token_ids} - {*end_token_ids}), np.intp)
        self.digits = DigitLimit(wrapped.tokens)
        self.trie = LLTokenizer(TokenizerWrapper(wrapped), eos_token=sorted(end_token_ids))


class _GuidanceTokenizer:
    """A tokenizer as llguidance expects one. A token that adds nothing to a reply matches no text."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, end_token_ids: Collection[int]) -> None:
        self.eos_token_id = min(end_token_ids)
        self.tokens = [tokenizer.token_bytes(token_id) for token_id in range(size)]
        silent = {one for one in (*tokenizer.silent_token_ids, *end_token_ids) if one < size}
        self.special_token_ids = sorted(silent)
        self._tokenizer = tokenizer
        self._ids = {token: one for one, token in enumerate(self.tokens) if one not in silent}
        self._longest = max(map(len, self._ids))

    def __call__(self, data: bytes) -> list[int]:
        """The tokens for text that a grammar forces."""
        token_ids = self._tokenizer.encode_reply(data.decode())
        if b"".join(self.tokens[one] for one in token_ids if one < len(self.tokens)) == data:
            return token_ids
        return self._longest_first(data)  # the tokenizer added a space, or normalized the text

    def _longest_first(self, data: bytes) -> list[int]:
        token_ids: list[int] = []
        while data:
            pieces = (data[:size] for size in range(min(self._longest, len(data)), 0, -1))
            if (piece := next(filter(self._ids.__contains__, pieces), None)) is None:
                break
            token_ids.append(self._ids[piece])
            data = data[len(piece) :]
        return token_ids
