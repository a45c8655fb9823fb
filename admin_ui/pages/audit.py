from admin_ui.access import OPERATORS
from admin_ui.views import view
from admin_ui.visit import Page, Visit
from billing.accounts.names import Names
from billing.audit.repository import list_events


@view("/audit", OPERATORS)
async def show_audit_log(visit: Visit) -> Page:
    async with visit.read() as tx:
        page = await list_events(tx, visit.page_request, tenant_id=visit.tenant_filter)
        return visit.show("audit.html", page=page, names=await Names.read(tx, None))
