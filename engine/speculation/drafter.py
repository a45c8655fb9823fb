from collections.abc import Callable
from typing import TYPE_CHECKING

from engine.scheduler.sequence import Guess, Sequence

if TYPE_CHECKING:
    from torch import Tensor


class Drafter:
    """A source of guesses. What it learns from one salt must not show in another's."""

    description: str
    cost: float = 0  # of a round of guesses, as a share of a step of the model with as many rows
    usual_confidence: float

    def guess(self, sequences: list[Sequence], spare_rows: float) -> list[Guess | None]:
        """The token after each one's tokens and drafts. It may cost `spare_rows` of the model's."""
        raise NotImplementedError

    def advanced(self, sequence: Sequence, state: Callable[[], "Tensor"]) -> None:
        """It has a new token. For a head on the model, `state` gives the hidden state behind that."""

    def finished(self, sequence: Sequence) -> None:
        pass

    def forget(self, owner: str) -> None:
        pass
