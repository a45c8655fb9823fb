"""The operator's view of the system's health."""

from datetime import timedelta

from saltgate.admin_ui.access import OPERATORS
from saltgate.admin_ui.visit import Page, Visit, view
from saltgate.billing.accounts.repository import NamesById
from saltgate.billing.activity.reports import activity_report
from saltgate.billing.core.clock import round_down
from saltgate.billing.core.store.transaction import PageRequest
from saltgate.billing.mail.service import count_undelivered
from saltgate.billing.metering.query import UsageQuery
from saltgate.billing.outbox.alerts import list_alerts
from saltgate.billing.outbox.messages import list_failing

_LATEST = PageRequest(10)


@view("/health", OPERATORS)
async def show_health(visit: Visit) -> Page:
    health = await visit.gateway.health()
    async with visit.read() as tx:
        since = round_down(tx.now - timedelta(hours=1))
        return visit.show(
            "health.html",
            since=since,
            health=health,
            models=visit.gateway.model_health(),
            activity=await activity_report(tx, UsageQuery(start=since)),
            failing=(await list_failing(tx, _LATEST)).data,
            undelivered=await count_undelivered(tx),
            alerts=(await list_alerts(tx, _LATEST)).data,
            names=await NamesById.read(tx, None),
        )
