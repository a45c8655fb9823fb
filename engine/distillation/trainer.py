"""Trains a head to match the model's distributions over several steps of drafting."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from saltgate.engine.distillation.batches import Batch
from saltgate.engine.distillation.head import Head
from saltgate.engine.distillation.replies import Reply
from saltgate.engine.distillation.soap import Soap
from saltgate.engine.distillation.vocabulary import Vocabulary

STEP_SHARES = 1.0, 0.3, 0.12  # of the positions. A later draft counts only if those before it were right.
_CANDIDATES = 2048
_TEMPERATURE = 0.8  # of the targets, between greedy requests and sampled ones
_STATE_LOSS = 1.0
_PEAK_RATE = 0.04
_GAIN_RATE = 0.1  # as a share of the matrices' rate
_WARM_UP_STEPS = 10


class Trainer(nn.Module):
    """Its `state_dict` is all that it takes to resume."""

    model_rows: Tensor
    draft_tokens: Tensor
    frequencies: Tensor
    steps: Tensor

    def __init__(self, head: Head, vocabulary: Vocabulary, logit_cap: float | None) -> None:
        super().__init__()
        self.head = head
        self._logit_cap = logit_cap
        self._matrices = [one for one in head.parameters() if one.ndim == 2]
        self.optimizers = nn.ModuleDict({str(at): Soap(one) for at, one in enumerate(self._matrices)})
        self._gain_optimizer = torch.optim.Adam([head.log_gains])  # which warms up again within a few steps
        self.register_buffer("model_rows", vocabulary.output_rows, persistent=False)
        self.register_buffer("draft_tokens", vocabulary.draft_tokens, persistent=False)
        self.register_buffer("frequencies", vocabulary.frequencies, persistent=False)
        self.register_buffer("steps", torch.tensor(0))

    def step(self, replies: Sequence[Reply], progress: float) -> float:
        """Learns from the replies, at a rate that falls to 0 as `progress` nears 1.

        Returns the share of first drafts that had the model's likeliest candidate.
        """
        batch = Batch.of(replies, STEP_SHARES, self.steps.device)
        candidates = self._candidates(batch.next_tokens)
        targets = torch.cat([origins + step + 1 for step, origins in enumerate(batch.origins)])
        wanted = functional.linear(batch.states, self.model_rows[candidates])
        if cap := self._logit_cap:
            wanted = (wanted / cap).tanh() * cap
        chances = (wanted / _TEMPERATURE).softmax(1)[targets]
        estimates = torch.cat(self.head(batch))
        logits = functional.linear(estimates, self.head.output_rows[candidates])
        # With little data, the states themselves teach what the few likely tokens do not.
        errors = estimates - (batch.states @ self.head.basis)[targets]
        loss = functional.cross_entropy(logits, chances) + _STATE_LOSS * errors.square().mean()
        self.zero_grad()
        torch.autograd.backward(loss)
        self._update(progress)
        first = len(batch.origins[0])
        return (logits[:first].argmax(1) == chances[:first].argmax(1)).float().mean().item()

    def _candidates(self, tokens: Tensor) -> Tensor:
        """The draft tokens that a batch's softmax is over: its own, and others by their frequency.

        The model's softmax is over the same ones, so the best logits are those of the whole vocabulary.
        """
        lots = self.frequencies / torch.empty_like(self.frequencies).exponential_()
        lots.masked_fill_(torch.isin(self.draft_tokens, tokens), torch.inf)
        return lots.topk(min(len(lots), max(_CANDIDATES, len(tokens)))).indices

    def _update(self, progress: float) -> None:
        step = int(self.steps.add_(1))
        rate = _PEAK_RATE * min(1, step / _WARM_UP_STEPS) * (1 - progress)
        for matrix, optimizer in zip(self._matrices, self.optimizers.values(), strict=True):
            assert isinstance(optimizer, Soap)
            optimizer.update(matrix, rate, step)
        self._gain_optimizer.param_groups[0]["lr"] = rate * _GAIN_RATE
        self._gain_optimizer.step()
