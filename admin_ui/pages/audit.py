"""The audit log."""

from datetime import date, datetime, time, timedelta
from urllib.parse import urlencode

from saltgate.admin_ui.access import OPERATORS
from saltgate.admin_ui.forms.fields import Choice, Day, Field
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.forms.shared import tenant_choice
from saltgate.admin_ui.visit import Page, Visit, view
from saltgate.billing.accounts.audit_log import ACTIONS, SUBJECTS, AuditEntry, AuditQuery, list_entries
from saltgate.billing.accounts.audit_names import look_up, prefix_of
from saltgate.billing.accounts.audit_words import title_of
from saltgate.billing.accounts.repository import NamesById
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.models.repository import all_models
from saltgate.billing.users.repository import list_users

_PAGES = {  # by the prefix of the target's id. Any other thing of a tenant's leads to the tenant
    "billing": "/settings",
    "brand": "/settings",
    "sign-up": "/sign-ups",
    "signup": "/sign-ups",
    "key": "{tenant}/keys",
    "user": "{tenant}/users",
    "plan": "/plans",
    "price": "/prices/history?{model}",
    "disc": "/prices?tenant_id={tenant_id}",
    "com": "{tenant}/contract",
    "fix": "{tenant}/contract",
    "cost": "/margins/costs",
    "mod": "/models/{id}",
    "rep": "/health",
    "inv": "/invoices/{id}",
    "cn": "/credit-notes/{id}/pdf",
    "led": "/payments/{id}",
    "promo": "{tenant}/balance",
    "cs": "{tenant}/balance",
    "req": "/requests/{id}",
}


@view("/audit", OPERATORS)
async def show_audit_log(visit: Visit) -> Page:
    async with visit.read() as tx:
        form = await _filters(tx)
        try:
            if form.read(visit.query):
                page = await list_entries(tx, _query(visit, form), visit.page_request)
                return visit.show("audit.html", form=form, page=page, links=await _links(tx, page.data))
        except InvalidInputError as error:
            form.add_error(error)
    return visit.show("audit.html", 400, form=form, page=None)


async def _filters(tx: Transaction) -> Form:
    actions: dict[str, str] = {}
    for subject in SUBJECTS:
        own = {one: title_of(one) for one in ACTIONS if one.startswith(f"{subject}.")}
        actions |= {subject: f"{subject.replace('_', ' ').capitalize()}: any change"} | own
    people = [*sorted(one.email or "" for one in await list_users(tx, None)), "admin-key", "cli", "saltgate"]
    fields = [
        Choice("action", "Action", options=actions, blank="All actions"),
        Field("actor", "Person", suggestions=people),
        tenant_choice((await NamesById.read(tx, None)).tenants),
        Day("from", "From"),
        Day("through", "Through"),
    ]
    return Form("Filters", fields)


def _query(visit: Visit, form: Form) -> AuditQuery:
    def midnight(day: date | None, days_later: int = 0) -> datetime | None:
        return datetime.combine(day + timedelta(days_later), time(), visit.zone) if day else None

    return AuditQuery(
        **{name: form.values[name] for name in ("tenant_id", "action", "actor")},
        target_id=visit.query.get("target_id"),
        start=midnight(form.values["from"]),
        end=midnight(form.values["through"], 1),
    )


async def _links(tx: Transaction, entries: list[AuditEntry]) -> dict[str, str]:
    """The path of each entry's subject, by the entry's id. One that is gone leads to the list that had it."""
    deleted = {one.id for one in (await all_models(tx)).values() if not one.in_force}
    existing = (await look_up(tx, (one.target_id for one in entries))).keys() - deleted
    links = {}
    for entry in entries:
        tenant, prefix = f"/tenants/{entry.tenant_id}" if entry.tenant_id else "", prefix_of(entry.target_id)
        page = _PAGES.get(prefix, tenant)
        if prefix in ("inv", "mod") and entry.target_id not in existing:
            page = page.removesuffix("/{id}")
        filters = {"model": entry.target_name, "tenant_id": entry.tenant_id}
        model = urlencode({name: value for name, value in filters.items() if value})
        links[entry.id] = page.format(
            id=entry.target_id, tenant=tenant, tenant_id=entry.tenant_id, model=model
        )
    return links
