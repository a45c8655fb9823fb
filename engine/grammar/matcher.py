"""Which tokens a grammar allows next. That is worked out on other threads, while the model runs."""

import os
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from functools import cache, cached_property, partial

import numpy as np
from llguidance import LLMatcher, LLParserLimits
from numpy.typing import NDArray

from saltgate.engine.errors import InvalidRequestError
from saltgate.engine.grammar.threads import FairThreads
from saltgate.engine.grammar.vocabulary import Vocabulary
from saltgate.engine.text.tokenizer import Tokenizer

MASK_WAIT_SECONDS = 0.005

_LIMITS = LLParserLimits(verbose_errors=False)
_SLOW_MASK_SECONDS = 0.02  # of processor time
_MASKS_AT_ONCE = min(max((os.cpu_count() or 1) // 2, 1), 8)
# Compilations and the masks of slow grammars are apart, so that they hold up neither masks nor steps.
_quick = FairThreads("mask", 2 * _MASKS_AT_ONCE, per_owner=_MASKS_AT_ONCE)
_slow = FairThreads("grammar", 4, per_owner=1, niceness=10)

Banned = NDArray[np.bool_]


class GrammarMatcher:
    """One choice's state in its grammar. If its mask `missed` a step, that sample is taken again later."""

    def __init__(self, new_parser: Callable[[], LLMatcher], vocabulary: Vocabulary, owner: str) -> None:
        self.missed = False
        self._new_parser = new_parser
        self._owner = owner
        self._is_slow = False
        self._vocabulary = vocabulary
        self._digit_run = 0
        self._next: Future[Banned | None] | None = None

    def start(self) -> Future[Banned | None]:
        """The future of the next mask. Only the first call compiles, so a queued request costs nothing."""
        self._next = self._next or _slow.submit(self._owner, self._begin)
        return self._next

    def cancel(self) -> None:
        if self._next:
            self._next.cancel()

    @property
    def is_behind(self) -> bool:
        return self.missed and not self.start().done()

    @property
    def banned(self) -> Banned | None:
        """The mask of banned tokens, or `None` if the grammar grew too complex or cannot be completed."""
        return self.start().result()

    def advance(self, token_id: int) -> None:
        self._next = (_slow if self._is_slow else _quick).submit(self._owner, partial(self._after, token_id))

    @staticmethod
    def wait_for_masks(matchers: "Collection[GrammarMatcher]") -> None:
        """Waits only a moment for the masks, so that a slow grammar holds up nobody else."""
        wait([matcher.start() for matcher in matchers], MASK_WAIT_SECONDS)
        for matcher in matchers:
            matcher.missed = not matcher.start().done()

    def _begin(self) -> Banned | None:
        self._parser = self._new_parser()
        return self._mask()

    def _after(self, token_id: int) -> Banned | None:
        began = time.thread_time()
        self._parser.consume_token(token_id)
        self._digit_run = self._vocabulary.digits.run_after(self._digit_run, token_id)
        banned = self._mask()
        self._is_slow = time.thread_time() - began > _SLOW_MASK_SECONDS
        return banned

    def _mask(self) -> Banned | None:
        bits = np.frombuffer(self._parser.compute_bitmask(), np.uint8)
        banned: Banned = np.unpackbits(bits, count=self._vocabulary.size, bitorder="little") == 0
        banned[self._vocabulary.control_token_ids] = True  # a negation in a caller's grammar would match them
        if self._parser.is_error() or banned.all():
            return None
        return self._vocabulary.digits.bounded(banned, self._digit_run)


class GrammarCompiler:
    """Compiles grammars for one model. It caches none, so no tenant can time another's schemas."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_token_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_token_ids = [one for one in end_token_ids if 0 <= one < vocab_size]

    def for_grammar(self, source: str, owner: str = "") -> Callable[[], GrammarMatcher]:
        """Returns a function that makes a matcher for each of a request's choices, from one compilation."""
        if not self._end_token_ids:
            raise InvalidRequestError("This model has no end token, which a grammar needs.", param="model")
        compiled = cache(lambda: LLMatcher(self._vocabulary.trie, source, log_level=0, limits=_LIMITS))
        return lambda: GrammarMatcher(lambda: compiled().deep_copy(), self._vocabulary, owner)

    def prepare(self) -> None:
        """Index the vocabulary now, and not beside running streams."""
        if self._end_token_ids:
            _ = self._vocabulary

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._tokenizer, self._vocab_size, self._end_token_ids)
