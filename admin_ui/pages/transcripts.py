from saltgate.admin_ui.access import EVERYONE, OWNERS, Audience
from saltgate.admin_ui.forms.fields import Count
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.visit import Page, Visit, form_view, view
from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.content.transcripts import service
from saltgate.billing.content.transcripts.schemas import MOST_HOURS, Retention
from saltgate.billing.operations.transcripts import change_retention

_TENANT_OWNERS = Audience(tenants=("owner",))  # the operator cannot consent in a tenant's place


@view("/tenants/{tenant_id}/transcripts", EVERYONE)
async def show_transcripts(visit: Visit, tenant_id: str) -> Page:
    async with visit.read() as tx:
        tenant = await get_tenant(tx, tenant_id)
        page = await service.list_reads(tx, tenant_id, visit.page_request)
    return visit.show("transcripts.html", tenant=tenant, page=page)


@form_view("/tenants/{tenant_id}/transcripts/retention", _TENANT_OWNERS)
async def edit_retention(visit: Visit, tenant_id: str) -> Page:
    hint = f"Up to {MOST_HOURS}. Empty keeps none. Any that are older than this are deleted now."
    form = Form(
        "Keep prompts and replies",
        [Count("hours", "Keep each for", hint, unit="hours")],
        intro="Your owners, keys with access and the operator can then read them. You see each reading.",
        initial=Retention((await visit.tenant(tenant_id)).transcript_hours),
        back=f"/tenants/{tenant_id}/transcripts",
    )

    async def save() -> Page:
        retention = form.new(Retention, hours=form.values["hours"])
        await change_retention(visit.gateway.database, visit.change(), tenant_id, retention)
        return visit.go(form.back, "Saved.")

    return await visit.submit(form, save)


# Not a GET, so that a link from elsewhere or a browser's prefetch cannot read one in the user's name.
@view("/requests/{request_id}/transcript", OWNERS, "POST")
async def read_transcript(visit: Visit, request_id: str) -> Page:
    async with visit.change() as tx:
        transcript = await service.read_transcript(tx, request_id, own_tenant_id=visit.own_tenant_id)
    return visit.show("transcript.html", transcript=transcript)
