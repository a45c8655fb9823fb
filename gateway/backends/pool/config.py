from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class PoolConfig:
    """How a model's replicas work together."""

    replicas: int = 1
    prefill_replicas: int = 0
    prefill_min_tokens: int = 128
    transfer_deadline_ms: int = 5000
