"""The gateway as the console sees it."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from typing import Any

from litestar import Request, Response, Router
from litestar.response.base import ASGIResponse

from admin_ui import site
from admin_ui.interface import Health, ModelHealth, Pool, Tier
from admin_ui.paths import PREFIX
from billing.accounts.schemas import Tenant
from billing.caching.advice import AdviceReport
from billing.caching.schemas import CacheQuota
from billing.documents.sheet import Sheet
from billing.exports.schemas import Dataset, Format, Selection
from gateway.admin import cache, documents, exports
from gateway.dialects.openai.chat import ChatCall
from gateway.dialects.openai.chat_choices import ChatChoices
from gateway.dialects.openai.response import respond
from gateway.errors import database_unavailable
from gateway.http.access import NEEDS_DATABASE, NOTES_REFUSALS, PUBLIC, check_standing
from gateway.http.bodies import parse_object
from gateway.http.errors import reported
from gateway.inference.request import Origin
from gateway.services import Services

_TIERS = {"device": "Device", "ram": "RAM", "disk": "Disk"}


def router(services: Services) -> Router:
    """No API key opens it: the console has its own sign-in, and each of its pages says who may see it."""
    handlers = site.route_handlers(_Gateway(services), for_pages=NEEDS_DATABASE, for_chat=NOTES_REFUSALS)
    return Router(PREFIX, route_handlers=handlers, opt=PUBLIC, include_in_schema=False)


def error_page(request: Request[Any, Any, Any], exception: Exception) -> Response[Any] | None:
    """`None` for a request that expects no page."""
    if not site.expects_page(request):
        return None
    error = reported(request, exception)
    is_unrouted = error.status == 404 and "route_handler" not in request.scope
    return site.error_page(
        request, error.status, "There is no such page." if is_unrouted else str(error), error.headers
    )


class _Gateway:
    def __init__(self, services: Services) -> None:
        self.database = services.database
        self.clerk = services.clerk
        self.change = services.change
        self.installation_id = services.installation_id
        self.models = list(services.backends)
        self.aliases = services.config.aliases
        self.leasing_models = list(services.leasing.keepers)
        self._services = services

    def health(self) -> Health:
        services = self._services
        return Health(
            models=list(self._model_health()),
            records_usage=services.inference.can_bill,
            checks_limits=services.checks_limits,
            shares_limits=bool(services.config.redis_url),
            is_draining=services.is_draining,
            workers=services.config.workers,
            running_requests=services.inference.running_count,
            spooled_records=services.spooled_count,
            started_at=services.started_at,
        )

    async def pools(self) -> list[Pool]:
        return [
            Pool(
                pool.model,
                Tier("Leased", pool.leased_tokens, pool.pool_tokens),
                [
                    Tier(name, getattr(pool.used, tier), getattr(pool.sizes, tier))
                    for tier, name in _TIERS.items()
                ],
                pool.takes_writes,
            )
            for pool in await cache.pools_of(self._services)
        ]

    async def quotas(self, tenant: Tenant) -> list[CacheQuota]:
        allowed = filter(tenant.with_limits_in_force().limits.allows, self.leasing_models)
        return await cache.quotas_of(self._services, tenant, allowed)

    async def advice(self, tenant_id: str, start: datetime, end: datetime) -> AdviceReport:
        return await cache.advise(self._services, tenant_id, start, end)

    async def purge_cache(self, actor: str, tenant_id: str) -> Tenant:
        return await cache.purge_tenant(self._services, actor, tenant_id)

    async def pdf(self, sheet: Sheet) -> Response[bytes]:
        return await documents.rendered(self._services, sheet, "pdf", "attachment")

    def export(
        self, asker: str | None, dataset: Dataset, file_format: Format, selection: Selection
    ) -> ASGIResponse:
        return exports.download(self._services, asker, dataset, file_format, selection)

    async def chat(self, request: Request[Any, Any, Any], key_id: str) -> ASGIResponse:
        if (caller := self._services.catalog.caller_with(key_id)) is None:
            raise database_unavailable()
        request.scope["auth"] = caller  # so that a refusal is put down to it
        check_standing(caller, self.database.clock())
        call = ChatCall.parse(parse_object(await request.body()))
        asked = replace(call.to_request(), route=request.scope["path_template"])
        reply = await self._services.inference.start(Origin(caller, None, {}), asked)
        return respond(call, ChatChoices(logprobs=call.logprobs), reply)

    def _model_health(self) -> Iterator[ModelHealth]:
        for name, backend in self._services.backends.items():
            runs_on = backend.keeper.info.description if backend.keeper else "an upstream server"
            yield ModelHealth(name, backend.is_ready, runs_on, backend.max_model_len)
