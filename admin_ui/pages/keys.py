from typing import Any

from saltgate.admin_ui.access import EVERYONE, OWNERS
from saltgate.admin_ui.forms.fields import Choice, Field, Moment
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.forms.shared import limit_fields
from saltgate.admin_ui.visit import Page, Visit, form_view, view
from saltgate.billing.accounts import keys, repository
from saltgate.billing.accounts.limits import Limits
from saltgate.billing.accounts.schemas import ApiKey, IssuedKey, KeyChange, NewKey, Rotation

_OVERLAPS = {0: "At once", 3600: "In an hour", 86_400: "In a day", 7 * 86_400: "In a week"}


@view("/tenants/{tenant_id}/keys", EVERYONE)
async def list_keys(visit: Visit, tenant_id: str) -> Page:
    async with visit.read() as tx:
        tenant = await repository.get_tenant(tx, tenant_id)
        page = await repository.list_keys(tx, tenant_id, visit.page_request)
    return visit.show("keys.html", tenant=tenant, page=page)


@form_view("/tenants/{tenant_id}/keys/new", OWNERS)
async def new_key(visit: Visit, tenant_id: str) -> Page:
    form = _form(tenant_id, "New API key", await _fields(visit, tenant_id, Limits()), submit="Create key")
    return await visit.save(
        form,
        lambda tx: keys.issue_key(tx, tenant_id, form.new(NewKey)),
        lambda key: _show_secret(visit, form, key),
    )


@form_view("/keys/{key_id}/edit", OWNERS)
async def edit_key(visit: Visit, key_id: str) -> Page:
    key = await _key(visit, key_id)
    fields = await _fields(visit, key.tenant_id, key.limits)
    form = _form(key.tenant_id, f"Edit the key {key.name}", fields, initial=key)
    return await visit.save(
        form, lambda tx: keys.update_key(tx, key.id, form.change(KeyChange)), "Key saved."
    )


@form_view("/keys/{key_id}/rotate", OWNERS)
async def rotate_key(visit: Visit, key_id: str) -> Page:
    key = await _key(visit, key_id)
    form = _form(
        key.tenant_id,
        f"Rotate the key {key.name}",
        [Choice("overlap_seconds", "The old secret stops working", options=_OVERLAPS, required=True)],
        submit="Make a new secret",
        intro="The key keeps its name, limits and usage.",
        initial=Rotation(),
    )
    return await visit.save(
        form,
        lambda tx: keys.rotate_key(tx, key.id, form.new(Rotation)),
        lambda issued: _show_secret(visit, form, issued),
    )


@form_view("/keys/{key_id}/revoke", OWNERS)
async def revoke_key(visit: Visit, key_id: str) -> Page:
    key = await _key(visit, key_id)
    which = "This imported key" if key.imported else f"The key that ends in {key.hint}"
    intro = f"{which} stops working within a second, for good."
    title = f"Revoke the key {key.name}"
    form = _form(key.tenant_id, title, submit="Revoke key", intro=intro, is_dangerous=True)
    return await visit.save(form, lambda tx: keys.revoke_key(tx, key.id), "Key revoked.")


async def _key(visit: Visit, key_id: str) -> ApiKey:
    async with visit.read() as tx:
        return await repository.get_key(tx, key_id, tenant_id=visit.own_tenant_id)


async def _fields(visit: Visit, tenant_id: str, current: Limits) -> list[Field | str]:
    tenant = await visit.tenant(tenant_id)
    return [
        Field("name", "Name", "To tell it from other keys.", required=True),
        Moment("expires_at", "Expires", f"In {visit.zone.key}. Empty is never.", zone=visit.zone),
        Choice(
            "transcript_access",
            "Transcripts",
            "With access it can turn them on, and read those of all keys.",
            options={False: "No access", True: "Access"},
            if_empty=False,
        ),
        "Limits of its own, within the tenant's",
        *limit_fields(tenant.currency, visit.models_for(tenant), current),
    ]


def _form(tenant_id: str, *arguments: Any, **options: Any) -> Form:
    return Form(*arguments, back=f"/tenants/{tenant_id}/keys", **options)


def _show_secret(visit: Visit, form: Form, key: IssuedKey) -> Page:
    advice = "Copy it now. It is not stored, so it cannot be shown again."
    title = f"Secret of the key {key.name}"
    return visit.show("secret.html", form=form, title=title, about="", secret=key.secret, advice=advice)
