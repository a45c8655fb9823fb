from engine.scheduler.sequence import Guess

_BANDS = 4
_PRIOR_GUESSES = 2
_MEMORY = 0.995  # for each token, so that drafting which was given up is tried again


class Acceptance:
    """How one sequence's guesses have fared. It corrects the drafter's own confidence."""

    def __init__(self, usual_confidence: float) -> None:
        self._usual = usual_confidence
        self._checked = [0.0] * _BANDS
        self._surplus = [0.0] * _BANDS  # of guesses that were right, over what their confidence promised
        self._right = 0.0
        self._length = 0

    @property
    def usual(self) -> float:
        """The chance of a guess that is yet to be made."""
        return (self._right + _PRIOR_GUESSES * self._usual) / (sum(self._checked) + _PRIOR_GUESSES)

    def chance(self, guess: Guess) -> float:
        band = _band(guess)
        return min(guess.confidence + self._surplus[band] / (self._checked[band] + _PRIOR_GUESSES), 0.99)

    def note(self, guess: Guess, *, was_right: bool) -> None:
        self._checked[_band(guess)] += 1
        self._surplus[_band(guess)] += was_right - guess.confidence
        self._right += was_right

    def age(self, length: int) -> None:
        """The sequence now has this `length`."""
        kept, self._length = _MEMORY ** (length - self._length), length
        self._checked = [count * kept for count in self._checked]
        self._surplus = [count * kept for count in self._surplus]
        self._right *= kept


def _band(guess: Guess) -> int:
    return min(int(guess.confidence * _BANDS), _BANDS - 1)
