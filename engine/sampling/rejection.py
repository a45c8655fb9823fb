"""The standard rejection sampler, which gives tokens the model's distribution whatever was drafted.

A draft that was not drawn is certain under its own distribution. For that, the rule comes to drawing from the
model as usual and keeping the draft if it is the same, so it needs none of this.
"""

import torch
from torch import Tensor

from saltgate.engine.devices.copies import upload
from saltgate.engine.kernels.layout import DrawParams
from saltgate.engine.kernels.reference.kernels import Kernels
from saltgate.engine.sampling.rows import LogitRow


def verify(
    logits: Tensor, rows: list[LogitRow], draws: list[DrawParams], kernels: Kernels
) -> list[DrawParams]:
    """Replaces the logits of each row whose draft was drawn. Returns how to draw from all rows then."""
    drawn = [
        (index, draft.token_id, draft.probabilities, _verdict_noise(row))
        for index, row in enumerate(rows)
        if (draft := row.next_draft) and draft.probabilities is not None
    ]
    if not drawn:
        return draws
    (indices, tokens, drafted, noises), device = zip(*drawn, strict=True), logits.device
    chosen, drafts = upload([indices, tokens], torch.int64, device)
    settings = upload([draws[index] for index in indices], torch.float64, device)
    wanted = kernels.probabilities(logits.index_select(0, chosen), settings)
    weights = rejection_weights(drafts, torch.stack(drafted), wanted, upload(noises, torch.float32, device))
    logits.index_copy_(0, chosen, weights.log())
    return [DrawParams(1, 0, 1, 0, one.noise) if at in indices else one for at, one in enumerate(draws)]


def rejection_weights(drafts: Tensor, drafted: Tensor, wanted: Tensor, noises: Tensor) -> Tensor:
    """For each row: its draft alone if that is accepted, or else what the drafter gave too little of."""
    drafts = drafts[:, None]
    is_accepted = noises[:, None] * drafted.gather(1, drafts) < wanted.gather(1, drafts)
    lacking = (wanted - drafted).clamp_(min=0)
    lacking = torch.where(
        lacking.sum(1, keepdim=True) > 0, lacking, wanted
    )  # or they differ only by rounding
    return torch.where(is_accepted, torch.zeros_like(wanted).scatter_(1, drafts, 1), lacking)


def _verdict_noise(row: LogitRow) -> float:
    return row.sequence.plan.noise(row.sequence.choice, row.output_length, "verdict")
