"""How many tokens a step a head would give on greedy replies."""

from collections.abc import Sequence

import torch
from msgspec import Struct

from saltgate.engine.distillation.batches import Batch
from saltgate.engine.distillation.head import Head
from saltgate.engine.distillation.replies import Reply
from saltgate.engine.distillation.vocabulary import Vocabulary

DRAFTS = 4


class Acceptance(Struct, frozen=True):
    """With `DRAFTS` in every step. `by_draft` is the share of steps in which each was accepted."""

    replies: int
    tokens_a_step: float
    by_draft: list[float]


@torch.no_grad()
def acceptance_of(head: Head, vocabulary: Vocabulary, replies: Sequence[Reply]) -> Acceptance:
    """Steps through each reply as the engine would. Drafts after a wrong one do not count."""
    device = head.embeddings.device
    draft_tokens = vocabulary.draft_tokens.to(device)
    runs: list[int] = []
    for reply in replies:
        batch = Batch.of([reply], [1] * DRAFTS, device)
        is_right = torch.zeros(len(batch.positions), DRAFTS, dtype=torch.bool, device=device)
        for step, (origins, estimates) in enumerate(zip(batch.origins, head(batch), strict=True)):
            drafts = draft_tokens[(estimates @ head.output_rows.T).argmax(1)]
            is_right[origins, step] = drafts == batch.next_tokens[origins + step + 1]
        accepted, row = is_right.cumprod(1).sum(1).tolist(), reply.prompt_rows
        while row < len(accepted) - 1:
            runs.append(accepted[row])
            row += accepted[row] + 1
    by_draft = [sum(run > draft for run in runs) / max(1, len(runs)) for draft in range(DRAFTS)]
    return Acceptance(len(replies), 1 + sum(by_draft), by_draft)
