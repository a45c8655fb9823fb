"""Which tokens a grammar allows next. That is worked out on other threads, while the model runs."""

import os
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache, cached_property

import numpy as np
from llguidance import LLMatcher, LLParserLimits
from numpy.typing import NDArray

from engine.errors import InvalidRequestError
from engine.grammar.vocabulary import Vocabulary
from engine.text.tokenizer import Tokenizer

PATIENCE_SECONDS = 0.005

_LIMITS = LLParserLimits(verbose_errors=False)
# Apart, so that no mask waits behind a compilation.
_compilers = ThreadPoolExecutor(2, "grammar")
_maskers = ThreadPoolExecutor(min(os.cpu_count() or 1, 8), "mask")

Banned = NDArray[np.bool_]


class Guide:
    """One choice's way through its grammar. If it `missed` a step, its sample is taken again later."""

    def __init__(self, new_matcher: Callable[[], LLMatcher], vocabulary: Vocabulary) -> None:
        self.missed = False
        self._vocabulary = vocabulary
        self._digit_run = 0
        self._banned: Future[Banned | None] = _compilers.submit(self._begin, new_matcher)

    @property
    def is_behind(self) -> bool:
        return self.missed and not self._banned.done()

    @property
    def banned(self) -> Banned | None:
        """`None` if the grammar cannot go on: it grew too complex, or nothing can complete it."""
        return self._banned.result()

    def advance(self, token_id: int) -> None:
        self._banned = _maskers.submit(self._after, token_id)

    @staticmethod
    def catch_up(guides: "Collection[Guide]") -> None:
        """Wait only a moment, so that a slow grammar holds up nobody else."""
        wait([guide._banned for guide in guides], PATIENCE_SECONDS)
        for guide in guides:
            guide.missed = not guide._banned.done()

    def _begin(self, new_matcher: Callable[[], LLMatcher]) -> Banned | None:
        self._matcher = new_matcher()
        return self._mask()

    def _after(self, token_id: int) -> Banned | None:
        self._matcher.consume_token(token_id)
        self._digit_run = self._vocabulary.digits.run_after(self._digit_run, token_id)
        return self._mask()

    def _mask(self) -> Banned | None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        banned: Banned = np.unpackbits(bits, count=self._vocabulary.size, bitorder="little") == 0
        if self._matcher.is_error() or banned.all():
            return None
        return self._vocabulary.digits.bounded(banned, self._digit_run)


class Guides:
    """For one model. Nothing is kept between requests, so no tenant can time another's schemas."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_token_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_token_ids = [one for one in end_token_ids if 0 <= one < vocab_size]

    def for_grammar(self, source: str) -> Callable[[], Guide]:
        """Makes a guide for each of a request's choices, from one compilation."""
        if not self._end_token_ids:
            raise InvalidRequestError("This model has no end token, which a grammar needs.", param="model")
        compiled = cache(lambda: LLMatcher(self._vocabulary.trie, source, log_level=0, limits=_LIMITS))
        return lambda: Guide(lambda: compiled().deep_copy(), self._vocabulary)

    def prepare(self) -> None:
        """Index the vocabulary now, and not beside running streams."""
        if self._end_token_ids:
            _ = self._vocabulary

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._tokenizer, self._vocab_size, self._end_token_ids)
