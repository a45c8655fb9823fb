from litestar import get

from billing.audit.repository import list_events
from billing.audit.schemas import AuditEvent
from billing.store.transaction import Page
from gateway.admin.scope import TenantScope
from gateway.http.dependencies import InjectedPage, InjectedServices


@get("/audit", tags=["Audit"])
async def list_audit_events(
    services: InjectedServices, page: InjectedPage, tenant_scope: TenantScope
) -> Page[AuditEvent]:
    """Every change that an operator made, through this API or a command."""
    async with services.database.read() as tx:
        return await list_events(tx, page, tenant_id=tenant_scope)
