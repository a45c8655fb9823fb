from litestar import Response, Router, get

from gateway.http.access import PUBLIC
from gateway.http.dependencies import InjectedServices


@get("/live")
async def live() -> dict[str, str]:
    """The worker answers."""
    return {"status": "live"}


@get("/ready")
async def ready(services: InjectedServices) -> Response[dict[str, str]]:
    """200 while limits can be checked, usage can be recorded and every model answers; otherwise 503."""
    if services.is_ready:
        return Response({"status": "ready"})
    return Response({"status": "unavailable"}, status_code=503)


router = Router("/health", route_handlers=[live, ready], opt=PUBLIC, tags=["Health"], security=[{}])
