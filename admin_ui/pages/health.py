from datetime import timedelta

from admin_ui.access import OPERATORS
from admin_ui.views import view
from admin_ui.visit import Page, Visit
from billing.accounts.names import Names
from billing.activity.reports import activity_report
from billing.alerts.repository import list_alerts
from billing.metering.query import UsageQuery
from billing.outbox.repository import list_failing
from billing.store.transaction import PageRequest

_LATEST = PageRequest(10)


@view("/health", OPERATORS)
async def show_health(visit: Visit) -> Page:
    async with visit.read() as tx:
        return visit.show(
            "health.html",
            health=visit.gateway.health(),
            activity=await activity_report(tx, UsageQuery(start=tx.now - timedelta(hours=1))),
            failing=(await list_failing(tx, _LATEST)).data,
            alerts=(await list_alerts(tx, _LATEST)).data,
            names=await Names.read(tx, None),
        )
