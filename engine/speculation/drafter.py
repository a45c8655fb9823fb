"""The interface of a source of draft tokens."""

from collections.abc import Iterable

from saltgate.engine.scheduler.sequence import DraftToken, Sequence


class Drafter:
    """Proposes draft tokens. What it learns from one salt must not show in another's."""

    description: str
    cost: float = 0  # of a round of drafts, as a share of a step of the model with as many rows
    usual_confidence: float

    def propose(self, sequences: list[Sequence], spare_rows: float) -> list[DraftToken | None]:
        """A draft to follow each sequence's tokens and drafts, for at most `spare_rows` of the model's."""
        raise NotImplementedError

    def can_draft(self, sequence: Sequence) -> bool:
        """Whether it would try to draft for a sequence now."""
        return True

    def loaded(self, blocks: Iterable[int]) -> None:
        """Is told, on any thread, of blocks that get their KV from a tier or a peer."""

    def finished(self, sequence: Sequence) -> None:
        """Is told of a reply that has ended."""

    def forget(self, owner: str) -> None:
        """Drops all that it has learned from an owner."""
