"""What a drafter with a KV cache spends on the tokens that it has not read yet."""

from saltgate.engine.scheduler.sequence import Sequence

MOST_TO_READ = 256  # tokens in one round
OVERHEAD = 1.25  # a small model runs less efficiently than its size suggests

_LIKELY_GAIN = 0.3  # of a step, for each token
_TRUSTED_TOKENS = 16


def repays(sequence: Sequence, rows: float, free_rows: float) -> bool:
    """Whether drafts should repay a reading that costs so many of the target's `rows`."""
    # A reply that has gone on for long is likely to go on, and so to repay the reading of a long prompt.
    repaying = min(sequence.tokens_left, sequence.output_length + _TRUSTED_TOKENS)
    return rows < repaying * free_rows * _LIKELY_GAIN
