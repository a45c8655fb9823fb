from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path

from saltgate.billing.core.cipher import Cipher
from saltgate.billing.mail.config import MailConfig
from saltgate.billing.models.schemas import ModelDefinition
from saltgate.billing.outbox.config import AlertConfig
from saltgate.billing.payments.schemas import StripeConfig
from saltgate.billing.sign_up.config import SignUpConfig
from saltgate.engine.config import EngineConfig
from saltgate.gateway.telemetry.log_format import LogFormat

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@dataclass(frozen=True, kw_only=True)
class PoolConfig:
    """How a model's replicas work together."""

    replicas: int = 1
    prefill_replicas: int = 0
    prefill_min_tokens: int = 128
    transfer_deadline_ms: int = 5000


@dataclass(frozen=True, kw_only=True)
class GatewayConfig:
    """The settings of `saltgate serve`, but for those of each fixed engine."""

    database_url: str = field(repr=False)
    data_dir: Path
    redis_url: str | None = field(default=None, repr=False)
    admin_key_hash: bytes | None = None
    encryption_key: str | None = field(default=None, repr=False)
    models: Mapping[str, ModelDefinition] = field(default_factory=dict, repr=False)  # the fixed ones
    own_settings: Mapping[str, Collection[str]] = field(default_factory=dict)  # of engines, in their tables
    has_only_the_default: bool = False  # because no model was given
    engine_defaults: EngineConfig = field(default_factory=lambda: EngineConfig(model=DEFAULT_MODEL))
    ray_address: str | None = None
    pools: Mapping[str, PoolConfig] = field(default_factory=dict)  # by served name, with Ray
    workers: int = 1
    trusted_proxies: Sequence[IPv4Network | IPv6Network] = ()
    allowed_private_networks: Sequence[IPv4Network | IPv6Network] = ()  # for URLs that tenants name
    metrics_port: int | None = None
    client_timeout_seconds: int = 30
    max_requests: int = 4096
    drain_seconds: int = 30
    database_grace_seconds: int = 60
    cache_dir: Path | None = None
    cache_share: float = 0.25
    cache_history_days: int = 7
    response_days: int = 30
    response_gb: int = 10
    record_days: int | None = None
    log_format: LogFormat = "auto"
    otlp_endpoint: str | None = None
    alerts: AlertConfig | None = None
    stripe: StripeConfig | None = None
    mail: MailConfig | None = None
    public_url: str | None = None
    sign_up: SignUpConfig = field(default_factory=SignUpConfig)
    # As the server found them at its start.
    restore_id: str = ""
    listen_ip: str = "127.0.0.1"
    listen_port: int = 0
    engines_file: Path | None = None

    @property
    def cipher(self) -> Cipher:
        return Cipher(self.data_dir, self.encryption_key)

    @property
    def max_connections(self) -> int:
        """Of one worker. Some are idle, and some get a quick refusal."""
        return self.max_requests + 4096
