from saltgate.admin_ui.access import OWNERS
from saltgate.admin_ui.forms.fields import Field
from saltgate.admin_ui.forms.form import Confirmation, Form
from saltgate.admin_ui.visit import Page, Visit, form_view
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import money_text
from saltgate.billing.metering.attribution.names import OTHERS, checked_end_user
from saltgate.billing.metering.query import UsageQuery
from saltgate.billing.metering.reports import usage_report
from saltgate.billing.operations import erasure


@form_view("/tenants/{tenant_id}/end-users/erase", OWNERS)
async def erase_end_user(visit: Visit, tenant_id: str) -> Page:
    tenant = await visit.tenant(tenant_id)
    form = Form(
        f"Erase an end user of {tenant.name}",
        [Field("end_user", "End user", "As Usage shows them.", required=True)],
        submit="Erase end user",
        back="/usage",
        intro=f"Their name is taken off all usage, which then counts under {OTHERS}. No bill changes.",
        is_dangerous=True,
        initial={"end_user": visit.query.get("end_user")},
    )

    async def act() -> Page:
        name = checked_end_user(form.values["end_user"])
        async with visit.read() as tx:
            totals = (await usage_report(tx, UsageQuery(tenant_id=tenant.id, end_user=name))).totals
        cost = money_text(totals.cost or Amount(), tenant.currency)
        outcome = f"{name} will be taken off {_requests(totals.requests)}, for {cost}. It cannot be undone."
        form.confirmation = Confirmation(outcome, [])
        if form.confirmation_token != (visit.posted or {}).get("confirmed"):
            return visit.show("form.html", form=form)
        erased = await erasure.erase_end_user(visit.gateway.database, tenant.id, name, visit.user.actor)
        notice = f"The end user is erased from {_requests(erased.requests)}."
        return visit.go("/usage", notice, tenant_id=tenant.id, group_by="end_user")

    return await visit.submit(form, act)


def _requests(count: int) -> str:
    return f"{count:,} request{'' if count == 1 else 's'}"
