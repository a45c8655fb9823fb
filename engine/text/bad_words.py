"""Words that a reply must not have. They are matched as tokens, so another way to split one gets through."""

from collections import defaultdict

from saltgate.engine.errors import InvalidRequestError
from saltgate.engine.text.spelling import tokens_within_reply
from saltgate.engine.text.tokenizer import Tokenizer

MAX_TOKENS_IN_A_WORD = 64


def spellings_of(words: list[str], tokenizer: Tokenizer) -> list[list[int]]:
    """Each word's tokens, with and without a leading space. A control token's name stands for that token."""
    if not words:
        return []
    control = {tokenizer.token_bytes(one): one for one in tokenizer.silent_token_ids}
    spellings = []
    for word in dict.fromkeys(word.lstrip() or word for word in words):
        spellings += [tokens_within_reply(space + word, tokenizer) for space in ("", " ")]
        if (token_id := control.get(word.encode())) is not None:
            spellings.append([token_id])
    if max(map(len, spellings)) > MAX_TOKENS_IN_A_WORD:
        message = f"'bad_words' takes words of at most {MAX_TOKENS_IN_A_WORD} tokens."
        raise InvalidRequestError(message, param="bad_words")
    return list(filter(None, spellings))


class BadWords:
    """Bans the last token of a spelling whenever the reply ends in those before it."""

    def __init__(self, spellings: list[list[int]]) -> None:
        self._last_tokens: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for *before, last in spellings:
            self._last_tokens[tuple(before)].append(last)
        self._look_back = max(map(len, self._last_tokens))

    def banned_after(self, tokens: list[int], prompt_length: int, drafts: list[int]) -> list[int]:
        recent = (*tokens[max(prompt_length, len(tokens) - self._look_back) :], *drafts)
        return [one for start in range(len(recent) + 1) for one in self._last_tokens.get(recent[start:], ())]
