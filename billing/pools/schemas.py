from datetime import datetime
from typing import Any, Literal

from msgspec import Struct

from billing.fields import Label

MOST_REPLICAS = 1000

Role = Literal["decode", "prefill"]
State = Literal["serving", "draining", "leaving"]
Phase = Literal["waiting", "loading", "ready", "failed"]
Json = dict[str, Any]


class NewReplica(Struct, frozen=True, forbid_unknown_fields=True):
    model: Label
    role: Role = "decode"


class Status(Struct, frozen=True):
    """How a replica was last seen. `detail` says what it waits for, runs on or failed of."""

    phase: Phase = "waiting"
    detail: str = ""
    host: str | None = None
    port: int | None = None
    requests: int = 0


class Replica(Struct, frozen=True):
    """`state` is what the operator wants. From `stopping_since`, it drains to be removed or restarted."""

    id: str
    model: str
    number: int
    role: Role
    state: State
    status: Status
    stopping_since: datetime | None
    created_at: datetime

    @property
    def takes_requests(self) -> bool:
        return self.state == "serving" and not self.stopping_since


class ConfiguredReplica(Replica, frozen=True):
    """With the `settings` that it runs by, and the `info` that its engine last gave under those."""

    settings: Json
    info: Json | None


class Pool(Struct, frozen=True):
    """As the gateway that started last had it. Replicas may have been added and removed since."""

    id: str
    settings: Json
    counts: dict[Role, int]
