"""What the console needs from the running gateway."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import datetime
from typing import Any, NamedTuple, Protocol

from litestar import Request, Response
from litestar.response.base import ASGIResponse

from billing.accounts.schemas import Tenant
from billing.caching.advice import AdviceReport
from billing.caching.schemas import CacheQuota
from billing.clerk import Clerk
from billing.documents.sheet import Sheet
from billing.exports.schemas import Dataset, Format, Selection
from billing.store.database import Database
from billing.store.transaction import Transaction


class ModelHealth(NamedTuple):
    name: str
    is_ready: bool
    runs_on: str
    context_tokens: int | None


class Health(NamedTuple):
    """As the worker that answers sees it."""

    models: list[ModelHealth]
    records_usage: bool
    checks_limits: bool
    shares_limits: bool
    is_draining: bool
    workers: int
    running_requests: int
    spooled_records: int
    started_at: datetime


class Tier(NamedTuple):
    name: str
    used: int
    size: int


class Pool(NamedTuple):
    model: str
    leased: Tier
    tiers: list[Tier]
    takes_writes: bool


class Gateway(Protocol):
    database: Database
    clerk: Clerk
    installation_id: str

    @property
    def models(self) -> Sequence[str]: ...

    @property
    def aliases(self) -> Mapping[str, str]:
        """The served name of each."""

    @property
    def leasing_models(self) -> Sequence[str]: ...

    @property
    def change(self) -> "Change": ...

    def health(self) -> Health: ...
    async def pools(self) -> list[Pool]: ...
    async def quotas(self, tenant: Tenant) -> list[CacheQuota]: ...
    async def advice(self, tenant_id: str, start: datetime, end: datetime) -> AdviceReport: ...
    async def purge_cache(self, actor: str, tenant_id: str) -> Tenant: ...
    async def pdf(self, sheet: Sheet) -> Response[bytes]: ...

    def export(
        self, asker: str | None, dataset: Dataset, file_format: Format, selection: Selection
    ) -> ASGIResponse:
        """`asker` is a tenant's id, or `None` for the operator."""

    async def chat(self, request: Request[Any, Any, Any], key_id: str) -> ASGIResponse:
        """Answers the request's body as Chat Completions does for that key."""


class Change(Protocol):
    def __call__(self, actor: str) -> AbstractAsyncContextManager[Transaction]:
        """A transaction whose changes are in effect on this worker when the block ends."""
