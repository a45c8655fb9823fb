"""The prompts as tokens: which are held out, and how the model is asked for its replies."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from random import Random
from typing import Self

from saltgate.engine.distillation.teacher import Request
from saltgate.engine.errors import ContextLengthError, InvalidRequestError, ModelError
from saltgate.engine.text.chat import Message
from saltgate.engine.text.tokenizer import Tokenizer

Conversation = Sequence[Message]

_LONGEST_PROMPT = 1024
_LONGEST_REPLY = 160
_MOST_PROMPTS = 100_000
_MOST_HELD_OUT = 64
_MOST_SLOTS = 192
_CACHE_TOKENS = 49_152
_PASSES = 4
_TEMPERATURE = 0.8

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompts:
    training: list[list[int]]
    held_out: list[list[int]]
    reply_tokens: int

    @classmethod
    def of(
        cls,
        conversations: Sequence[Conversation],
        held_out: Sequence[Conversation],
        tokenizer: Tokenizer,
        positions: int,
    ) -> Self:
        """Without any `held_out`, it holds out a tenth. No prompt is in both parts, or twice in one."""
        reply_tokens = min(_LONGEST_REPLY, positions // 2)
        limit = min(_LONGEST_PROMPT, positions - reply_tokens)
        training = _tokenized(conversations, tokenizer, limit)
        apart = _tokenized(held_out, tokenizer, limit) if held_out else training[: -(-len(training) // 10)]
        apart = apart[:_MOST_HELD_OUT]
        if not (training := [one for one in training if one not in apart]):
            raise ModelError("no prompt is left to train on, besides those that are held out")
        return cls(training, apart, reply_tokens)

    @property
    def context(self) -> int:
        return max(map(len, self.training + self.held_out)) + self.reply_tokens

    @property
    def slots(self) -> int:
        """How many replies are written at once."""
        return min(_MOST_SLOTS, _CACHE_TOKENS // self.context, len(self.training) * _PASSES)

    def held_out_requests(self) -> list[Request]:
        return [Request(prompt, 0, self.reply_tokens) for prompt in self.held_out]

    def requests(self, skipping: int) -> Iterator[Request]:
        """Several passes over the prompts. A third of the first is greedy, and the rest is sampled."""
        for at, prompt in islice(enumerate(self.training * _PASSES), skipping, None):
            is_greedy = at < len(self.training) and at % 3 == 0
            yield Request(prompt, 0 if is_greedy else _TEMPERATURE, self.reply_tokens)


def _tokenized(conversations: Sequence[Conversation], tokenizer: Tokenizer, limit: int) -> list[list[int]]:
    """In an order that is random, but the same in every run."""
    prompts, too_long = [], 0
    for messages in Random(0).sample(conversations, min(len(conversations), _MOST_PROMPTS)):
        try:
            prompts.append(tuple(tokenizer.encode_chat(messages, limit)))
        except ContextLengthError:
            too_long += 1
        except InvalidRequestError as error:
            raise ModelError(
                f"the prompt {str(messages[-1]['content'])[:60]!r} cannot be used: {error}"
            ) from error
    if not prompts:
        raise ModelError(f"every prompt is longer than {limit:,} tokens")
    if too_long:
        _log.warning(
            "Prompts of more than %s tokens are left out: %s of them.", f"{limit:,}", f"{too_long:,}"
        )
    return list(map(list, dict.fromkeys(prompts)))
