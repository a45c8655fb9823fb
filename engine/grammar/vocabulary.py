from collections.abc import Collection

from llguidance import LLTokenizer, TokenizerWrapper

from engine.grammar.numbers import Digits
from engine.text.tokenizer import Tokenizer


class Vocabulary:
    """A model's tokens, indexed for grammars."""

    def __init__(self, tokenizer: Tokenizer, size: int, end_token_ids: Collection[int]) -> None:
        spelling = _Spelling(tokenizer, size, end_token_ids)
        self.size = size
        self.digits = Digits(spelling.tokens)
        self.trie = LLTokenizer(TokenizerWrapper(spelling), eos_token=sorted(end_token_ids))


class _Spelling:
    """With the names that llguidance reads. A token that adds nothing to a reply matches no text."""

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
