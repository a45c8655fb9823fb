from litestar import get

from saltgate.billing.activity.status import Health
from saltgate.gateway.http.dependencies import InjectedServices


@get("/health", tags=["Health"], opt={"needs_database": False})
async def get_health(services: InjectedServices) -> Health:
    """The state of every worker, and each member's load. It answers while the database is down."""
    return await services.status.health()
