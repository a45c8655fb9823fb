"""The gateway as the console sees it."""

import functools
from collections.abc import Callable
from datetime import datetime
from typing import Any

from litestar import Request, Response, Router, get
from litestar.response import Redirect
from litestar.response.base import ASGIResponse
from msgspec.structs import replace

from saltgate.admin_ui import site, storefront
from saltgate.admin_ui.interface import CachePool, CacheTierUse, ModelHealth
from saltgate.admin_ui.paths import PREFIX
from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.activity.status import Health, RunningPage, RunningRequest
from saltgate.billing.cache_advice.report import AdviceReport
from saltgate.billing.caching.schemas import CacheQuota
from saltgate.billing.core.store.transaction import PageRequest
from saltgate.billing.exports.schemas import ExportFile
from saltgate.billing.invoices.documents.content import DocumentContent
from saltgate.billing.metering.schemas import UsageRecord
from saltgate.billing.prices.offers import ModelKind, ModelOffer
from saltgate.billing.users.schemas import User
from saltgate.gateway.admin import cache, documents, exports
from saltgate.gateway.callers import check_standing
from saltgate.gateway.dialects.openai.chat import ChatCall
from saltgate.gateway.dialects.openai.response import respond
from saltgate.gateway.dialects.retrieval.embeddings import EmbeddingCall
from saltgate.gateway.dialects.retrieval.fields import EncoderCall
from saltgate.gateway.dialects.retrieval.rerank import RerankCall
from saltgate.gateway.errors import database_unavailable
from saltgate.gateway.http.access import NEEDS_DATABASE, NOTES_REFUSALS, PUBLIC
from saltgate.gateway.http.bodies import parse_object
from saltgate.gateway.http.capacity import ASSIGNS_ITS_SLOT, slot_of
from saltgate.gateway.http.clients import network_of
from saltgate.gateway.http.errors import reported
from saltgate.gateway.inference.request import Origin
from saltgate.gateway.services import Services

# Anybody may read this. A session that a worker remembers may have been ended since, so it opens nothing.
_HEALTH_WITHOUT_DATABASE = (
    "The database is out of reach, so nobody's sign-in can be checked. Meanwhile, GET /admin/v1/health gives "
    "the state of workers and models to whoever has the admin key."
)
_TIERS = {"device": "Device", "ram": "RAM", "disk": "Disk"}
_CALLS: dict[ModelKind, type[ChatCall | EncoderCall]] = {
    "generation": ChatCall,
    "embedding": EmbeddingCall,
    "reranking": RerankCall,
}


def router(services: Callable[[], Services]) -> Router:
    """The console's routes. They take no API key: users sign in, and each page says who may see it."""
    gateway = functools.cache(lambda: _Gateway(services()))
    handlers = site.route_handlers(
        gateway, for_pages=NEEDS_DATABASE | ASSIGNS_ITS_SLOT, for_chat=NOTES_REFUSALS
    )
    handlers += storefront.route_handlers(gateway, NEEDS_DATABASE)
    return Router(PREFIX, route_handlers=handlers, opt=PUBLIC, include_in_schema=False)


@get("/", opt=PUBLIC, include_in_schema=False)
async def lead_to_the_console() -> Redirect:
    return Redirect(PREFIX)


def error_page(request: Request[Any, Any, Any], exception: Exception) -> Response[Any] | None:
    """The error as a page of the console, or `None` for a request that expects no page."""
    if not site.expects_page(request):
        return None
    error = reported(request, exception)
    is_unrouted = error.status == 404 and "route_handler" not in request.scope
    message = "There is no such page." if is_unrouted else str(error)
    if error.code == "database_unavailable" and request.scope["path"].rstrip("/") == f"{PREFIX}/health":
        message = _HEALTH_WITHOUT_DATABASE
    return site.error_page(request, error.status, message, error.headers)


class _Gateway:
    def __init__(self, services: Services) -> None:
        self.database = services.database
        self.billing_jobs = services.billing_jobs
        self.change = services.change
        self.installation_id = services.installation_id
        self.public_url = services.config.public_url
        self.cipher = services.config.cipher
        self.allowed_private_networks = services.config.allowed_private_networks
        self.shares_limits = bool(services.config.redis_url)
        self.sign_up = services.config.sign_up
        self.model_editor = services.model_editor
        self._services = services

    @property
    def models(self) -> list[str]:
        return list(self._services.models.served)

    @property
    def leasing_models(self) -> list[str]:
        return list(self._services.leasing.retentions)

    @property
    def offers(self) -> dict[str, ModelOffer]:
        return {name: model.offer for name, model in self._services.models.served.items()}

    @property
    def kinds(self) -> dict[str, ModelKind]:
        return {name: kind for name, model in self._services.models.served.items() if (kind := model.kind)}

    @property
    def image_models(self) -> list[str]:
        return [
            name for name, model in self._services.models.served.items() if model.capabilities.takes_images
        ]

    @property
    def aliases(self) -> dict[str, str]:
        return self._services.models.aliases

    def address_of(self, request: Request[Any, Any, Any]) -> tuple[str, str]:
        address = request.client.host if request.client else ""
        return address, network_of(address)

    async def identify(self, request: Request[Any, Any, Any], user: User | None) -> None:
        slot = slot_of(request.scope)
        await (slot.assign(user.tenant_id, is_report=True) if user else slot.assign_to_stranger())

    async def find_request(self, request_id: str, tenant_id: str | None) -> UsageRecord | RunningRequest:
        return await self._services.status.find(request_id, tenant_id)

    async def running_requests(self, page: PageRequest, tenant_id: str | None) -> RunningPage:
        return await self._services.status.running(page, tenant_id)

    async def health(self) -> Health:
        return await self._services.status.health()

    def model_health(self) -> list[ModelHealth]:
        models = self._services.models.served.values()
        return [ModelHealth(one.name, one.is_ready, one.description, one.max_model_len) for one in models]

    async def pools(self) -> list[CachePool]:
        pools = []
        for pool in cache.pools_of(self._services):
            leased = CacheTierUse("Leased", pool.leased_tokens, pool.pool_tokens)
            tiers = [
                CacheTierUse(name, getattr(pool.used, tier), getattr(pool.sizes, tier))
                for tier, name in _TIERS.items()
            ]
            pools.append(CachePool(pool.model, leased, tiers, pool.takes_writes))
        return pools

    async def quotas(self, tenant: Tenant) -> list[CacheQuota]:
        allowed = filter(tenant.with_limits_in_force().limits.allows, self.leasing_models)
        return await cache.quotas_of(self._services, tenant, allowed)

    async def advice(self, tenant_id: str, start: datetime, end: datetime) -> AdviceReport:
        return await cache.advise(self._services, tenant_id, start, end)

    async def purge_cache(self, actor: str, tenant_id: str) -> Tenant:
        return await cache.purge_tenant(self._services, actor, tenant_id)

    async def pdf(self, document: DocumentContent) -> Response[bytes]:
        return await documents.rendered(document, "pdf", "attachment")

    def export(self, asker: str | None, file: ExportFile) -> ASGIResponse:
        return exports.download(self._services, asker, file)

    async def chat(self, request: Request[Any, Any, Any], key_id: str, kind: ModelKind) -> ASGIResponse:
        if (caller := self._services.catalog.caller_with(key_id)) is None:
            raise database_unavailable()
        request.scope["auth"] = caller  # so that a refusal is put down to it
        check_standing(caller, self.database.clock())
        body = await request.body()
        await slot_of(request.scope).assign(caller.tenant.id)
        call = _CALLS[kind].parse(parse_object(body))
        asked = replace(call.to_request(), route=request.scope["path_template"])
        reply = await self._services.inference.start(Origin(caller, None, {}), asked)
        if isinstance(call, ChatCall):
            # The page needs the request's id at once, to show the cost of a turn that is stopped early.
            return respond(call, call.choices(), reply, patience=0)
        return call.respond(reply)
