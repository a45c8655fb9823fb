"""What the workers are doing at this moment. None of it is stored."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from saltgate.billing.prices.tiers import Tier

RunningPhase = Literal["waiting", "reading_prompt", "generating", "settling"]
LoadState = Literal["ready", "draining", "loading", "down"]


class _RunningRequest(Struct, frozen=True, kw_only=True):
    id: str
    tenant_id: str
    key_id: str
    model: str
    route: str
    status: Literal["running"] = "running"
    phase: RunningPhase
    tier: Tier
    created_at: datetime
    elapsed_ms: float


class TenantRunningRequest(_RunningRequest, frozen=True, kw_only=True):
    """A request that was admitted at `created_at` and has not ended. It has no cost yet."""


# Not a subclass of `TenantRunningRequest`, so that a type checker refuses it wherever a tenant is answered.
class RunningRequest(_RunningRequest, frozen=True, kw_only=True):
    """All that a `TenantRunningRequest` has, and for the operator alone, who has the request."""

    member: str
    host: str
    worker_id: str

    def for_tenant(self) -> TenantRunningRequest:
        return TenantRunningRequest(
            **{name: getattr(self, name) for name in _RunningRequest.__struct_fields__}
        )


class RunningPage(Struct, frozen=True):
    """Running requests, newest first. Unless it `is_complete`, some workers could not be asked."""

    data: list[RunningRequest]
    next_cursor: str | None
    is_complete: bool

    def for_tenant(self) -> "TenantRunningPage":
        return TenantRunningPage([one.for_tenant() for one in self.data], self.next_cursor, self.is_complete)


class TenantRunningPage(Struct, frozen=True):
    """Running requests, newest first. Unless it `is_complete`, some may be missing."""

    data: list[TenantRunningRequest]
    next_cursor: str | None
    is_complete: bool


class WorkerHealth(Struct, frozen=True, kw_only=True):
    """One HTTP worker. Without the database it `records_usage` in its spool, for the grace period.

    It `checks_limits` while any shard of the admission store is open. Only a Redis cluster has several.
    """

    id: str
    host: str
    started_at: datetime
    is_draining: bool
    reaches_database: bool
    records_usage: bool
    checks_limits: bool
    closed_shards: list[int] = []
    requests: int
    spooled_records: int


class MemberLoad(Struct, frozen=True, kw_only=True):
    """The load of an engine on `host`, of a `replica` or of an upstream. What is not known is null.

    An engine counts sequences: each choice of each prompt. An upstream tells nothing of its queue, so all
    requests that were sent to it are `running`. Rates are of the last five seconds.
    """

    model: str
    member: str
    host: str | None = None
    replica: int | None = None
    state: LoadState
    running: int = 0
    waiting: int | None = None
    capacity: int | None = None
    prompt_tokens_per_second: float | None = None
    output_tokens_per_second: float = 0


class Health(Struct, frozen=True):
    """The state of the `workers` that answered, on all hosts. Unless it `is_complete`, there may be more."""

    workers: list[WorkerHealth]
    members: list[MemberLoad]
    is_complete: bool
