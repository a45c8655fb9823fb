"""The reference's penalties in NumPy, whose calls on a few hundred tokens cost a fraction of torch's."""

import numpy as np
from numpy.typing import NDArray

from saltgate.engine.kernels.layout import PenaltyParams


def penalize_row(
    logits: NDArray[np.float32], counts: NDArray[np.int32], params: PenaltyParams, drafts: list[int]
) -> None:
    row = logits[int(params.row)]
    tokens, in_reply = counts[int(params.counts_row), :, : int(params.distinct)]
    own = row.take(tokens)
    if params.repetition != 1:
        own = np.where(own > 0, own / params.repetition, own * params.repetition)
    if params.presence or params.frequency:
        for draft in drafts:
            in_reply = in_reply + (tokens == draft)
        own -= ((in_reply > 0) * params.presence + in_reply * params.frequency).astype(np.float32)
    row.put(tokens, own)
