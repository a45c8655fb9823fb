"""JSON sets no bound on a number, and a model that has written many digits tends to go on for ever."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

MOST_DIGITS = 40  # in a row; an integer of 128 bits has 39

_DIGITS = b"0123456789"


class Digits:
    def __init__(self, tokens: Sequence[bytes]) -> None:
        self._tokens = tokens
        self._begins_with_one = np.array([token[:1].isdigit() for token in tokens])
        self._only_in_text = np.array([token in (b'"', b"x") for token in tokens])

    def run_after(self, run: int, token_id: int) -> int:
        """How many digits the reply ends in, if it ended in `run` before this token."""
        token = self._tokens[token_id]
        return run + len(token) if token.isdigit() else len(token) - len(token.rstrip(_DIGITS))

    def bounded(self, banned: NDArray[np.bool_], run: int) -> NDArray[np.bool_]:
        """Text may have any number of digits, and so may a number whose schema leaves no other way."""
        if run < MOST_DIGITS or not banned[self._only_in_text].all():
            return banned
        return banned if (stricter := banned | self._begins_with_one).all() else stricter
