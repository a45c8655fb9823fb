"""What an engine says of itself, before anything else."""

from array import array
from collections.abc import Sequence

from msgspec import Struct

from saltgate.engine.checkpoints.modules import ModelKind
from saltgate.engine.errors import ContextLengthError, InvalidRequestError
from saltgate.engine.sampling_params import SamplingParams

LEAST_STEP_SECONDS = 60.0
"""The time that any engine is allowed for a step, in which a kernel may have to be compiled."""


class TierTokens(Struct, frozen=True):
    device: int
    ram: int
    disk: int


class ModelInfo(Struct, frozen=True, tag=True):
    """What a loaded model accepts, and a line for people on how it runs.

    A model with recurrent state resumes only from a snapshot, which takes the room of `snapshot_tokens`.
    An engine whose step takes more than `longest_step_seconds` hangs.
    """

    max_model_len: int
    vocab_size: int
    description: str
    block_size: int
    tier_sizes: TierTokens
    snapshot_tokens: int = 0
    longest_step_seconds: float = LEAST_STEP_SECONDS
    weight_format: str = ""
    kind: ModelKind = "generation"
    dimensions: int = 0  # of an embedding
    takes_images: bool = False

    @property
    def keepable_tokens(self) -> int:
        """The tokens that can be retained. With a disk tier, RAM only holds copies."""
        return self.tier_sizes.disk or self.tier_sizes.ram

    def check(self, prompt: Sequence[int], sampling: SamplingParams) -> None:
        """Raise `InvalidRequestError` unless the model can serve this."""
        if not prompt:
            raise InvalidRequestError("The prompt is empty.", param="prompt")
        reply = max(sampling.min_tokens, 1) if sampling.max_tokens is None else sampling.max_tokens
        if len(prompt) + reply > self.max_model_len:
            raise ContextLengthError(
                f"This model's maximum context length is {self.max_model_len} tokens, but the request "
                f"needs {len(prompt) + reply}: {len(prompt)} for the prompt and {reply} for the reply.",
                param="prompt",
            )
        token_fields = {
            "prompt": prompt,
            "logit_bias": list(sampling.logit_bias),
            "stop_token_ids": sampling.stop_token_ids,
        }
        for name, token_ids in token_fields.items():
            if token_ids and not _are_below(self.vocab_size, token_ids):
                message = f"'{name}' has a token id outside the vocabulary (0 to {self.vocab_size - 1})."
                raise InvalidRequestError(message, param=name)


def _are_below(bound: int, token_ids: Sequence[int]) -> bool:
    if isinstance(token_ids, array):  # as a tokenizer gives them, without a sign
        import numpy as np  # not at the top: a server imports this module before it starts its engine

        return bool(np.asarray(token_ids).max() < bound)
    return min(token_ids) >= 0 and max(token_ids) < bound
