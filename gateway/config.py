from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from billing.alerts.schemas import AlertConfig
from billing.payments.schemas import StripeConfig
from gateway.backends.pool.config import PoolConfig
from gateway.telemetry.logs import LogFormat

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@dataclass(frozen=True, kw_only=True)
class GatewayConfig:
    """The settings of `saltgate serve` that are not a model's."""

    database_url: str = field(repr=False)
    data_dir: Path
    redis_url: str | None = field(default=None, repr=False)
    admin_key_hash: bytes | None = None
    aliases: Mapping[str, str] = field(default_factory=dict)  # the served name of each
    ray_address: str | None = None
    pools: Mapping[str, PoolConfig] = field(default_factory=dict)  # by served name, with Ray
    workers: int = 1
    max_requests: int = 4096
    drain_seconds: int = 30
    database_grace_seconds: int = 60
    cache_dir: Path | None = None
    cache_share: float = 0.25
    cache_history_days: int = 7
    response_days: int = 30
    record_days: int | None = None
    log_format: LogFormat = "auto"
    otlp_endpoint: str | None = None
    alerts: AlertConfig | None = None
    stripe: StripeConfig | None = None
    restore_id: str = ""  # the database's, as the server found it at its start
