"""The rows of logits that a step draws from."""

from typing import NamedTuple

from saltgate.engine.grammar.matcher import Banned, GrammarMatcher
from saltgate.engine.scheduler.sequence import DraftToken, Sequence


class LogitRow(NamedTuple):
    """The logits after a sequence's tokens and its first `drafts`, as if those had been accepted."""

    sequence: Sequence
    drafts: list[int]
    mask: Banned | None  # its grammar's

    @property
    def output_length(self) -> int:
        return self.sequence.output_length + len(self.drafts)

    @property
    def next_draft(self) -> DraftToken | None:
        """The draft that this row verifies."""
        drafts = self.sequence.drafts
        return drafts[len(self.drafts)] if len(self.drafts) < len(drafts) else None


def rows_of(sequences: list[Sequence]) -> list[LogitRow]:
    """A row for each sequence and each of its drafts, up to the first for which its grammar has no mask."""
    if matchers := [one.matcher for one in sequences if one.matcher]:
        GrammarMatcher.wait_for_masks(matchers)
    rows = []
    for sequence in sequences:
        drafts = sequence.draft_ids
        masks = sequence.matcher.masks if sequence.matcher else [None] * (1 + len(drafts))
        rows += [LogitRow(sequence, drafts[:count], mask) for count, mask in enumerate(masks)]
    return rows
