"""Decides how many tokens to draft: one more is checked only if it should raise the step's tokens a second.

Costs follow from the number of rows and not from a clock, so counts owe nothing to requests that have ended.
"""

from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from engine.scheduler.sequence import Guess, Sequence
from engine.scheduler.step import Step
from engine.speculation.acceptance import Acceptance
from engine.speculation.drafter import Drafter

MOST_DRAFTS = 11

_UNHIDDEN = 0.15  # of a row's cost: attention and sampling, which the weights' reading does not hide
_CAUTION = 1.25  # the costs are estimates, and a narrow gain may be a loss


@dataclass
class _Tally:
    """A step with the drafts so far. Costs are in rows of a step that is bound by arithmetic."""

    free_rows: float
    row_cost: float
    rows: int
    spare_rows: float
    tokens: float
    drafting_cost: float = 0

    def cost_of(self, rows: int) -> float:
        return float((rows**3 + self.free_rows**3) ** (1 / 3)) + self.row_cost * rows

    def least_chance(self, more_cost: float = 0) -> float:
        """At which another row pays, with `more_cost` for its guess."""
        if self.spare_rows < 1 + more_cost:
            return 1
        now = self.cost_of(self.rows)
        return (
            _CAUTION
            * (self.cost_of(self.rows + 1) - now + more_cost)
            * self.tokens
            / (now + self.drafting_cost)
        )


class Speculator:
    """Each row of a model with experts reads `unshared_weights` of its own, as a share of one row's."""

    def __init__(self, drafter: Drafter, free_rows: float, unshared_weights: float) -> None:
        self.drafter = drafter
        self._free_rows = free_rows * (1 - unshared_weights)
        self._row_cost = _UNHIDDEN + free_rows * unshared_weights
        self._acceptances: WeakKeyDictionary[Sequence, Acceptance] = WeakKeyDictionary()

    def draft(self, step: Step, make_room: Callable[[Sequence], bool]) -> None:
        """Fill the `drafts` of the step's streams. `make_room` tries to find KV space for one more."""
        tally = _Tally(self._free_rows, self._row_cost, step.size.tokens, step.spare_rows, step.size.tokens)
        if tally.least_chance() >= 1:
            return
        streams = [chunk.sequence for chunk in step.chunks if chunk.yields_token and chunk.output_length]
        for sequence in streams:
            if sequence not in self._acceptances:
                self._acceptances[sequence] = Acceptance(self.drafter.usual_confidence)
            self._acceptances[sequence].age(len(sequence.tokens))
        chances = dict.fromkeys(streams, 1.0)  # that all its drafts are right
        while hopeful := self._hopeful(chances, tally):
            guesses = self.drafter.guess(hopeful, tally.spare_rows - 1)
            cost = self.drafter.cost * tally.cost_of(len(hopeful))
            tally.drafting_cost, tally.spare_rows = tally.drafting_cost + cost, tally.spare_rows - cost
            offers = [
                (chances[sequence] * self._acceptances[sequence].chance(guess), sequence, guess)
                for sequence, guess in zip(hopeful, guesses, strict=True)
                if guess
            ]
            chances = {}
            for chance, sequence, guess in sorted(offers, key=lambda offer: -offer[0]):
                if chance > tally.least_chance() and make_room(sequence):
                    sequence.drafts.append(guess)
                    chances[sequence] = chance
                    tally.rows, tally.spare_rows = tally.rows + 1, tally.spare_rows - 1
                    tally.tokens += chance

    def check(self, sequence: Sequence, guess: Guess, token_id: int) -> bool:
        self._acceptances[sequence].note(guess, was_right=(is_right := guess.token_id == token_id))
        return is_right

    def _hopeful(self, chances: dict[Sequence, float], tally: _Tally) -> list[Sequence]:
        """Those whose next guess should be worth making. One that is free is made and then judged."""
        if not chances:
            return []
        least = tally.least_chance(self.drafter.cost * tally.cost_of(len(chances)) / len(chances))
        return [
            sequence
            for sequence, chance in chances.items()
            if len(sequence.drafts) < min(MOST_DRAFTS, sequence.tokens_left - 1)
            and chance * (self._acceptances[sequence].usual if self.drafter.cost else 1) > least
        ]
