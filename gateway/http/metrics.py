import asyncio
from typing import Any

from litestar import Request, get

from gateway.http.access import PUBLIC, require_operator
from gateway.http.dependencies import InjectedServices
from gateway.telemetry.metrics import CONTENT_TYPE, scrape
from gateway.telemetry.observation import REPORT_SECONDS


@get("/metrics", opt=PUBLIC, media_type=CONTENT_TYPE, tags=["Health"], security=[{}])
async def get_metrics(services: InjectedServices, request: Request[Any, Any, Any]) -> str:
    """For Prometheus, over all of this host's workers. With the admin key, also by tenant."""
    if with_tenants := "authorization" in request.headers:
        require_operator(request.scope, services.catalog)
    await asyncio.sleep(2 * REPORT_SECONDS)  # so that every request that has finished is counted
    return (await asyncio.to_thread(scrape, with_tenants=with_tenants)).decode()
