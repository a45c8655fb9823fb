"""The routes for monitoring: liveness, readiness and Prometheus's metrics."""

import asyncio
import ipaddress
from contextlib import suppress
from typing import Any, Literal

from litestar import Request, Response, Router, get
from litestar.types import Scope
from msgspec import Struct

from saltgate.gateway.config import GatewayConfig
from saltgate.gateway.errors import ApiError, unauthorized
from saltgate.gateway.http.access import PUBLIC, require_operator
from saltgate.gateway.http.capacity import ALWAYS_ANSWERED
from saltgate.gateway.http.dependencies import InjectedServices
from saltgate.gateway.telemetry.metrics import CONTENT_TYPE, scrape
from saltgate.gateway.telemetry.observation import REPORT_SECONDS

_FROM_A_PROXY = (b"forwarded", b"x-forwarded-", b"x-real-ip", b"via")


@get("/health/live", security=[{}])
async def live() -> dict[str, str]:
    """200 as long as the worker answers at all."""
    return {"status": "live"}


class Readiness(Struct, omit_defaults=True):
    status: Literal["ready", "unavailable"]
    models: dict[str, Literal["ready", "down"]] | None = None


@get("/health/ready", security=[{}])
async def ready(services: InjectedServices, request: Request[Any, Any, Any]) -> Response[Readiness]:
    """200 while limits can be checked, usage can be recorded and any model answers; otherwise 503.

    With the admin key, it has the state of each model.
    """
    readiness = Readiness("ready" if services.is_ready else "unavailable")
    with suppress(ApiError):  # a probe gets its answer whatever key it sends
        require_operator(request.scope, services.catalog)
        models = services.models.served.items()
        readiness.models = {name: "ready" if one.is_ready else "down" for name, one in models}
    return Response(readiness, status_code=200 if readiness.status == "ready" else 503)


@get("/metrics", media_type=CONTENT_TYPE)
async def get_metrics(services: InjectedServices, request: Request[Any, Any, Any]) -> str:
    """For Prometheus, over all of this host's workers. With the admin key, also by tenant."""
    if with_tenants := "authorization" in request.headers:
        require_operator(request.scope, services.catalog)
    elif not _is_local(request.scope, services.config):
        raise unauthorized("This route needs the admin key. To scrape without one, set --metrics-port.")
    await asyncio.sleep(2 * REPORT_SECONDS)  # so that every request that has finished is counted
    return (await asyncio.to_thread(scrape, with_tenants=with_tenants)).decode()


def _is_local(scope: Scope, config: GatewayConfig) -> bool:
    """Whether only this machine can reach the server, and no proxy on it has passed the request on."""
    is_passed_on = config.trusted_proxies or any(
        name.startswith(_FROM_A_PROXY) for name, _ in scope["headers"]
    )
    return ipaddress.ip_address(config.listen_ip).is_loopback and not is_passed_on


router = Router(
    "/", route_handlers=[live, ready, get_metrics], opt={**PUBLIC, **ALWAYS_ANSWERED}, tags=["Health"]
)
