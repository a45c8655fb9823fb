from datetime import datetime
from typing import Any, Literal

from msgspec import Struct

from saltgate.billing.core.fields import Label

MOST_REPLICAS = 1000

ReplicaRole = Literal["decode", "prefill"]
State = Literal["serving", "draining", "leaving"]
Phase = Literal["waiting", "loading", "ready", "failed"]
Json = dict[str, Any]


class NewReplica(Struct, frozen=True, forbid_unknown_fields=True):
    model: Label
    role: ReplicaRole = "decode"


class ReplicaStatus(Struct, frozen=True):
    """How a replica was last seen. `detail` says what it waits for, runs on or failed of."""

    phase: Phase = "waiting"
    detail: str = ""
    host: str | None = None
    port: int | None = None
    requests: int = 0


class Replica(Struct, frozen=True):
    """One engine of a model. `state` is what the operator wants. From `stopping_since` it drains to stop."""

    id: str
    model: str
    number: int
    role: ReplicaRole
    state: State
    status: ReplicaStatus
    stopping_since: datetime | None
    created_at: datetime

    @property
    def takes_requests(self) -> bool:
        return self.state == "serving" and not self.stopping_since


class ConfiguredReplica(Replica, frozen=True):
    """A replica with the `settings` that it runs by, and the `info` that its engine last gave under those."""

    settings: Json
    info: Json | None


class StoredPool(Struct, frozen=True):
    """A model's pool, as the last gateway to start had it. Replicas may have come and gone since."""

    id: str  # the served name
    settings: Json
    counts: dict[ReplicaRole, int]
