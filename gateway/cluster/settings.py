import hashlib
import hmac
from importlib.metadata import version
from typing import Self

import msgspec
from msgspec import Struct, field

from saltgate.billing.pools.schemas import ConfiguredReplica, Json
from saltgate.engine.config import EngineConfig

PIPELINE_SUFFIX = ".pipeline"
"""Ends the name of an actor that has a placement group, of the same name."""


class ReplicaSettings(Struct, frozen=True):
    """What a replica runs with. It is restarted when any of it changes. Folders are on its own node."""

    engine: EngineConfig
    cache_root: str
    release: str = field(default_factory=lambda: version("saltgate"))

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        return msgspec.convert(stored, cls)

    def to_json(self) -> Json:
        stored: Json = msgspec.to_builtins(self)
        return stored

    @property
    def terms(self) -> tuple[str, int]:
        """What token ids and leases mean. Gateways and replicas work together only if they agree on it."""
        return self.engine.model, self.engine.block_size

    def key_from(self, pool_key: bytes) -> bytes:
        """The key for connecting to a replica. Other `terms` give another, and so cannot connect."""
        return hmac.digest(pool_key, msgspec.json.encode(self.terms), "sha256")


def differences(before: Json, after: Json) -> list[str]:
    """The names of the settings that differ."""
    old, new = ({**one, **one["engine"], "engine": None} for one in (before, after))
    return [name for name in new if old.get(name) != new[name]]


def actor_name(replica: ConfiguredReplica) -> str:
    digest = hashlib.sha256(msgspec.json.encode(replica.settings, order="sorted"))
    is_pipeline = replica.settings["engine"].get("pipeline_parallel_size", 1) > 1
    return f"{replica.id}.{digest.hexdigest()[:8]}{PIPELINE_SUFFIX * is_pipeline}"
