"""Decides how many tokens to draft: one more is checked only if it should raise the step's tokens a second.

Costs follow from the number of rows and not from a clock, so counts owe nothing to requests that have ended.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from saltgate.engine.scheduler.sequence import MOST_DRAFTS, DraftToken, Sequence
from saltgate.engine.scheduler.step import ScheduledStep
from saltgate.engine.speculation.drafter import Drafter

_BANDS = 4  # of confidence
_PRIOR_DRAFTS = 2
_MEMORY = 0.995  # for each token, so that drafting which was given up is tried again
_SURE = 0.8  # a free draft with this chance leaves too little to gain by asking a drafter that costs

_UNHIDDEN = 0.15  # of a row's cost: attention and sampling, which the weights' reading does not hide
_CAUTION = 1.25  # the costs are estimates, and a narrow gain may be a loss
_OVERLAP_GAIN = 0.2  # the share of a step on a GPU that the host's work between two steps is taken to be


class AcceptanceRate:
    """How one sequence's drafts have fared. It corrects the drafter's own confidence."""

    def __init__(self, usual_confidence: float) -> None:
        self._usual = usual_confidence
        self._checked = [0.0] * _BANDS
        self._surplus = [0.0] * _BANDS  # of drafts that were right, over what their confidence promised
        self._right = 0.0
        self._length = 0

    @property
    def usual(self) -> float:
        """The chance of a draft that is yet to be made."""
        return (self._right + _PRIOR_DRAFTS * self._usual) / (sum(self._checked) + _PRIOR_DRAFTS)

    def chance(self, draft: DraftToken) -> float:
        band = _band(draft)
        return min(draft.confidence + self._surplus[band] / (self._checked[band] + _PRIOR_DRAFTS), 0.99)

    def note(self, draft: DraftToken, *, was_right: bool) -> None:
        self._checked[_band(draft)] += 1
        self._surplus[_band(draft)] += was_right - draft.confidence
        self._right += was_right

    def age(self, length: int) -> None:
        """Fades the counts by the tokens that the sequence has gained, up to this `length`."""
        kept, self._length = _MEMORY ** (length - self._length), length
        self._checked = [count * kept for count in self._checked]
        self._surplus = [count * kept for count in self._surplus]
        self._right *= kept


def _band(draft: DraftToken) -> int:
    return min(int(draft.confidence * _BANDS), _BANDS - 1)


class _Offer(NamedTuple):
    chance: float  # if the drafts before it are right
    draft: DraftToken


@dataclass
class _DraftBudget:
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
        """The chance of acceptance at which another row pays, if drafting it costs `more_cost`."""
        if self.spare_rows < 1 + more_cost:
            return 1
        now = self.cost_of(self.rows)
        added = self.cost_of(self.rows + 1) - now + more_cost
        return _CAUTION * added * self.tokens / (now + self.drafting_cost)


class Speculator:
    """Adds drafts to steps. With experts, each row reads its own `unshared_weights`, a share of a row's.

    With a `lookup` beside the `drafter`, each draft is that of the one which promises more.
    """

    def __init__(
        self, drafter: Drafter, free_rows: float, unshared_weights: float, lookup: Drafter | None = None
    ) -> None:
        self.drafter = drafter
        self.lookup = lookup
        self._free_rows = free_rows * (1 - unshared_weights)
        self._row_cost = _UNHIDDEN + free_rows * unshared_weights
        self._acceptances: WeakKeyDictionary[Sequence, list[AcceptanceRate]] = WeakKeyDictionary()

    def draft(self, step: ScheduledStep, make_room: Callable[[Sequence], bool]) -> None:
        """Fill the `drafts` of the step's streams. `make_room` tries to find KV space for one more."""
        budget = self._budget(step)
        chances = self._streams(step, budget)
        while offers := self._offers(chances, budget):
            ranked = [(chances[sequence] * own, sequence, draft) for sequence, (own, draft) in offers.items()]
            chances = {}
            for chance, sequence, draft in sorted(ranked, key=lambda offer: -offer[0]):
                if chance > budget.least_chance() and make_room(sequence):
                    sequence.drafts.append(draft)
                    chances[sequence] = chance
                    budget.rows, budget.spare_rows = budget.rows + 1, budget.spare_rows - 1
                    budget.tokens += chance

    def outweighs_overlap(self, step: ScheduledStep) -> bool:
        """Whether drafts for the step's streams promise more than starting each step before the last ends.

        The two exclude each other: a draft needs the token before it, and the next step the verdict.
        """
        budget = self._budget(step)
        streams, best = self._streams(step, budget), defaultdict[Sequence, float](float)
        for source, drafter in enumerate(self._drafters):
            asked = self._candidates(source, streams, budget)
            if drafter.cost:
                chances = {one: self._acceptances[one][source].usual for one in asked}
            else:
                chances = {one: offer.chance for one, offer in self._ask(source, asked, budget).items()}
            best.update({one: max(best[one], chance) for one, chance in chances.items()})
        least = budget.least_chance()
        # A run of drafts with one chance has so many accepted, on average.
        return sum(one / (1 - one) for one in best.values() if one > least) > _OVERLAP_GAIN * budget.rows

    def check(self, sequence: Sequence, draft: DraftToken, token_id: int) -> bool:
        is_right = draft.token_id == token_id
        self._acceptances[sequence][draft.source].note(draft, was_right=is_right)
        return is_right

    def finished(self, sequence: Sequence) -> None:
        for drafter in self._drafters:
            drafter.finished(sequence)

    def forget(self, owner: str) -> None:
        for drafter in self._drafters:
            drafter.forget(owner)

    @property
    def _drafters(self) -> list[Drafter]:
        """In the order in which they are asked."""
        return [self.lookup, self.drafter] if self.lookup else [self.drafter]

    def _offers(self, chances: dict[Sequence, float], budget: _DraftBudget) -> dict[Sequence, _Offer]:
        """One round of drafts: the best that any drafter has for each sequence."""
        best: dict[Sequence, _Offer] = {}
        for source in range(len(self._drafters)):
            unsure = {one: own for one, own in chances.items() if one not in best or best[one].chance < _SURE}
            asked = self._candidates(source, unsure, budget)
            for sequence, offer in self._ask(source, asked, budget).items():
                if sequence not in best or offer.chance > best[sequence].chance:
                    best[sequence] = offer
        return best

    def _ask(self, source: int, sequences: list[Sequence], budget: _DraftBudget) -> dict[Sequence, _Offer]:
        if not sequences:
            return {}
        drafter = self._drafters[source]
        proposals = drafter.propose(sequences, budget.spare_rows - 1)
        cost = drafter.cost * budget.cost_of(len(sequences))
        budget.drafting_cost, budget.spare_rows = budget.drafting_cost + cost, budget.spare_rows - cost
        return {
            sequence: _Offer(self._acceptances[sequence][source].chance(draft), draft._replace(source=source))
            for sequence, draft in zip(sequences, proposals, strict=True)
            if draft
        }

    def _budget(self, step: ScheduledStep) -> _DraftBudget:
        rows = step.size.tokens
        return _DraftBudget(self._free_rows, self._row_cost, rows, step.spare_rows, tokens=rows)

    def _streams(self, step: ScheduledStep, budget: _DraftBudget) -> dict[Sequence, float]:
        """The sequences that may get drafts, each with the chance that all its drafts so far are right."""
        if budget.least_chance() >= 1:
            return {}
        streams = [
            one.sequence for one in step.chunks if one.is_current and one.yields_token and one.output_length
        ]
        for sequence in streams:
            if sequence not in self._acceptances:
                self._acceptances[sequence] = [AcceptanceRate(one.usual_confidence) for one in self._drafters]
            for rate in self._acceptances[sequence]:
                rate.age(len(sequence.tokens))
        return dict.fromkeys(streams, 1.0)

    def _candidates(
        self, source: int, chances: dict[Sequence, float], budget: _DraftBudget
    ) -> list[Sequence]:
        """The sequences whose next draft should be worth making. A free draft is made, and judged after."""
        if not chances:
            return []
        drafter = self._drafters[source]
        least = budget.least_chance(drafter.cost * budget.cost_of(len(chances)) / len(chances))
        return [
            sequence
            for sequence, chance in chances.items()
            if len(sequence.drafts) < min(MOST_DRAFTS, sequence.tokens_left - 1)
            and chance * (self._acceptances[sequence][source].usual if drafter.cost else 1) > least
            and drafter.can_draft(sequence)
        ]
