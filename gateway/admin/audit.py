from typing import Annotated

from litestar import get
from litestar.params import QueryParameter

from saltgate.billing.accounts.audit_log import AuditEntry, AuditQuery, list_entries
from saltgate.billing.core.store.transaction import Page
from saltgate.billing.metering.query import parse_range
from saltgate.gateway.admin.scope import Db, TenantScope
from saltgate.gateway.admin.usage import From, Timezone, To
from saltgate.gateway.http.dependencies import InjectedPage, InjectedServices


@get("/audit", tags=["Audit"])
async def list_audit_events(
    services: InjectedServices,
    db: Db,
    page: InjectedPage,
    tenant_scope: TenantScope,
    action: Annotated[str, QueryParameter(description="Such as key.rotate, or key for all of them.")] = "",
    done_by: Annotated[str, QueryParameter(name="actor", description="Or an email address, or cli.")] = "",
    target_id: Annotated[str, QueryParameter(description="The id of what was changed.")] = "",
    start: From = "",
    end: To = "",
    timezone: Timezone = "",
) -> Page[AuditEntry]:
    """Every change that was made through the console, this API or a command."""
    span = parse_range(start, end, timezone or services.catalog.timezone)
    return await db.read(list_entries, AuditQuery(tenant_scope, action, done_by, target_id, *span), page)
