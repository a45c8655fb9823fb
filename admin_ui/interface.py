"""What the console needs from the running gateway."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import datetime
from typing import Any, NamedTuple, Protocol

from litestar import Request, Response
from litestar.response.base import ASGIResponse

from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.activity.status import Health, RunningPage, RunningRequest
from saltgate.billing.cache_advice.report import AdviceReport
from saltgate.billing.caching.schemas import CacheQuota
from saltgate.billing.core.cipher import Cipher
from saltgate.billing.core.networks import Network
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import PageRequest, Transaction
from saltgate.billing.exports.schemas import ExportFile
from saltgate.billing.invoices.documents.content import DocumentContent
from saltgate.billing.metering.schemas import UsageRecord
from saltgate.billing.models.schemas import Model, ModelChange, ModelDefinition
from saltgate.billing.prices.offers import ModelKind, ModelOffer
from saltgate.billing.sign_up.config import SignUpConfig
from saltgate.billing.users.schemas import User
from saltgate.billing.workers.jobs import BillingJobs


class ModelHealth(NamedTuple):
    name: str
    is_ready: bool
    runs_on: str
    context_tokens: int | None


class CacheTierUse(NamedTuple):
    name: str
    used: int
    size: int


class CachePool(NamedTuple):
    model: str
    leased: CacheTierUse
    tiers: list[CacheTierUse]
    takes_writes: bool


class ModelEditor(Protocol):
    """Tries a change out, and stores it. Raises `BillingError` if it is refused."""

    async def create(self, actor: str, new: ModelDefinition) -> Model: ...

    async def change(
        self,
        actor: str,
        name: str,
        change: ModelChange | Callable[[ModelDefinition], ModelChange],
        *,
        force: bool = False,
    ) -> Model: ...

    async def delete(self, actor: str, name: str, *, force: bool = False) -> None: ...


class Gateway(Protocol):
    database: Database
    billing_jobs: BillingJobs
    installation_id: str
    public_url: str | None
    cipher: Cipher
    allowed_private_networks: Sequence[Network]
    shares_limits: bool
    sign_up: SignUpConfig

    @property
    def model_editor(self) -> ModelEditor: ...
    @property
    def models(self) -> list[str]: ...
    @property
    def leasing_models(self) -> list[str]: ...
    @property
    def offers(self) -> dict[str, ModelOffer]: ...

    @property
    def kinds(self) -> dict[str, ModelKind]:
        """Those that are known, by model."""

    @property
    def image_models(self) -> list[str]:
        """The models that are known to take images."""

    @property
    def aliases(self) -> Mapping[str, str]:
        """The served name of each."""

    @property
    def change(self) -> Callable[[str], AbstractAsyncContextManager[Transaction]]:
        """Opens a transaction for an actor, whose changes are in effect on this worker when it ends."""

    def address_of(self, request: Request[Any, Any, Any]) -> tuple[str, str]:
        """The client's address past the operator's proxies, and the network that limits count it in."""

    async def identify(self, request: Request[Any, Any, Any], user: User | None) -> None:
        """Count the request in its user's share of the server. Without a user, its body must be small."""

    async def find_request(self, request_id: str, tenant_id: str | None) -> UsageRecord | RunningRequest: ...
    async def running_requests(self, page: PageRequest, tenant_id: str | None) -> RunningPage: ...
    async def health(self) -> Health: ...
    def model_health(self) -> list[ModelHealth]: ...
    async def pools(self) -> list[CachePool]: ...
    async def quotas(self, tenant: Tenant) -> list[CacheQuota]: ...
    async def advice(self, tenant_id: str, start: datetime, end: datetime) -> AdviceReport: ...
    async def purge_cache(self, actor: str, tenant_id: str) -> Tenant: ...
    async def pdf(self, document: DocumentContent) -> Response[bytes]: ...

    def export(self, asker: str | None, file: ExportFile) -> ASGIResponse:
        """Stream an export. `asker` is a tenant's id, or `None` for the operator."""

    async def chat(self, request: Request[Any, Any, Any], key_id: str, kind: ModelKind) -> ASGIResponse:
        """Answers the request's body for that key, as Chat Completions or the route of that `kind` does."""
