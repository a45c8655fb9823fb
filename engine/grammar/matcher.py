"""Which tokens a grammar allows next. That is worked out on other threads, while the model runs."""

import os
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from functools import cache, cached_property, partial
from typing import Any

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
_DraftMask = tuple[int, Banned | None]  # a draft, and the mask after it


class _Parser:
    """A place in a grammar, and in any run of digits."""

    def __init__(self, inner: LLMatcher, vocabulary: Vocabulary, digit_run: int = 0) -> None:
        self._inner = inner
        self._vocabulary = vocabulary
        self._digit_run = digit_run

    def copy(self) -> "_Parser":
        return _Parser(self._inner.deep_copy(), self._vocabulary, self._digit_run)

    def consume(self, tokens: list[int]) -> None:
        for token_id in tokens:
            self._inner.consume_token(token_id)
            self._digit_run = self._vocabulary.digits.run_after(self._digit_run, token_id)

    def mask(self) -> Banned | None:
        bits = np.frombuffer(self._inner.compute_bitmask(), np.uint8)
        banned: Banned = np.unpackbits(bits, count=self._vocabulary.size, bitorder="little") == 0
        banned[self._vocabulary.control_token_ids] = True  # a negation in a caller's grammar would match them
        if self._inner.is_error() or banned.all():
            return None
        return self._vocabulary.digits.bounded(banned, self._digit_run)


class GrammarMatcher:
    """One choice's state in its grammar. If its mask `missed` a step, that sample is taken again later."""

    def __init__(self, new_parser: Callable[[], LLMatcher], vocabulary: Vocabulary, owner: str) -> None:
        self.missed = False
        self._new_parser = new_parser
        self._owner = owner
        self._is_slow = False
        self._vocabulary = vocabulary
        self._parser_lock = threading.Lock()  # a look ahead may outlast its step
        self._next: Future[Banned | None] | None = None
        self._unconsumed: list[int] = []  # accepted drafts, whose masks came from a copy of the parser
        self._looking: Future[None] | None = None
        self._coming: list[_DraftMask] = []  # which that fills
        self._ahead: list[_DraftMask] = []  # those that were in time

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

    @property
    def masks(self) -> list[Banned | None]:
        """The masks that were in time for this step: the next token's, then one after each leading draft."""
        return [] if self.missed else [self.banned, *(mask for _, mask in self._ahead)]

    def advance(self, token_id: int) -> None:
        self._unconsumed.append(token_id)
        if self._ahead and self._ahead[0][0] == token_id:
            self._next = Future()
            self._next.set_result(self._ahead.pop(0)[1])
            return
        tokens, self._unconsumed, self._ahead = self._unconsumed, [], []
        self._next = (_slow if self._is_slow else _quick).submit(self._owner, partial(self._after, tokens))

    def look_ahead(self, drafts: list[int]) -> None:
        """Starts on the mask after each draft, so that a step can draw from all its rows at once."""
        if not self._is_slow:
            job = partial(self._try_drafts, self.start(), [*self._unconsumed], drafts, self._coming)
            self._looking = _quick.submit(self._owner, job)

    @staticmethod
    def wait_for_masks(matchers: "Collection[GrammarMatcher]") -> None:
        """Waits only a moment for the masks, so that a slow grammar holds up nobody else."""
        futures: list[Future[Any]] = [matcher.start() for matcher in matchers]
        wait(futures + [one._looking for one in matchers if one._looking], MASK_WAIT_SECONDS)
        for matcher in matchers:
            matcher.missed = not matcher.start().done()
            if matcher._looking:
                matcher._looking.cancel()
            matcher._ahead, matcher._coming, matcher._looking = [*matcher._coming], [], None

    def _begin(self) -> Banned | None:
        self._parser = _Parser(self._new_parser(), self._vocabulary)
        return self._parser.mask()

    def _after(self, tokens: list[int]) -> Banned | None:
        began = time.thread_time()
        with self._parser_lock:
            self._parser.consume(tokens)
            banned = self._parser.mask()
        self._is_slow = time.thread_time() - began > _SLOW_MASK_SECONDS
        return banned

    def _try_drafts(
        self, first: Future[Banned | None], accepted: list[int], drafts: list[int], masks: list[_DraftMask]
    ) -> None:
        """Fills `masks`, until a draft is banned or the step has gone on without the rest."""
        if (banned := first.result()) is None or banned[drafts[0]]:
            return
        with self._parser_lock:
            parser = self._parser.copy()  # not every grammar can be rolled back
        parser.consume(accepted)
        for draft in drafts:
            if banned is None or banned[draft] or masks is not self._coming:
                return
            parser.consume([draft])
            masks.append((draft, banned := parser.mask()))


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
