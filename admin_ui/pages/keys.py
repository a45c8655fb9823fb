from collections.abc import Sequence
from typing import Any

from saltgate.admin_ui.access import EVERYONE, OWNERS
from saltgate.admin_ui.forms.fields import Choice, Field, Moment
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.forms.shared import limit_fields
from saltgate.admin_ui.visit import Page, Visit, form_view, view
from saltgate.billing.accounts import keys, own_keys, playground_keys, repository
from saltgate.billing.accounts.limits import Limits
from saltgate.billing.accounts.schemas import (
    IssuedKey,
    KeyChange,
    ListedKey,
    NewKey,
    OldSecret,
    Rotation,
    Tenant,
)

_OVERLAPS = {0: "At once", 3600: "In an hour", 86_400: "In a day", 7 * 86_400: "In a week"}


@view("/tenants/{tenant_id}/keys", EVERYONE)
async def list_keys(visit: Visit, tenant_id: str) -> Page:
    async with visit.read() as tx:
        tenant = await repository.get_tenant(tx, tenant_id)
        page = await repository.list_keys(tx, tenant_id, visit.page_request)
    return visit.show("keys.html", tenant=tenant, page=page)


@form_view("/tenants/{tenant_id}/keys/new", OWNERS)
async def new_key(visit: Visit, tenant_id: str) -> Page:
    tenant = await visit.tenant(tenant_id)
    intro = f"What it is used for is billed to {tenant.name}."
    form = _form(tenant, "New API key", _fields(visit, tenant, Limits()), submit="Create key", intro=intro)
    return await _issue(visit, form, tenant)


@form_view("/tenants/{tenant_id}/keys/new-management", OWNERS)
async def new_management_key(visit: Visit, tenant_id: str) -> Page:
    tenant = await visit.tenant(tenant_id)
    intro = (
        f"With it a program makes, limits, rotates and revokes the ordinary keys of {tenant.name}, and sets "
        "its alerts, its end users' budgets and automatic top-up, which charges the saved card. It can erase "
        "an end user. It cannot call models itself, but the keys that it makes can."
    )
    form = _form(tenant, "New management key", _common_fields(visit), submit="Create key", intro=intro)
    return await _issue(visit, form, tenant, management=True)


@form_view("/keys/{key_id}/edit", OWNERS)
async def edit_key(visit: Visit, key_id: str) -> Page:
    key, tenant = await _key(visit, key_id)
    fields = _common_fields(visit) if key.management else _fields(visit, tenant, key.limits)
    intro = f"This is a {'management ' * key.management}key of {tenant.name}."
    form = _form(tenant, f"Edit the key {key.name}", fields, intro=intro, initial=key)
    return await visit.save(
        form,
        lambda tx: keys.update_key(tx, key.id, form.change(KeyChange)),
        lambda saved: form.saved(f"the key {saved.name}"),
    )


@form_view("/keys/{key_id}/rotate", OWNERS)
async def rotate_key(visit: Visit, key_id: str) -> Page:
    key, tenant = await _key(visit, key_id)
    hint = "Secrets from earlier rotations keep their own ends, unless this one comes sooner."
    hint = hint if key.old_secrets else ""
    form = _form(
        tenant,
        f"Rotate the key {key.name}",
        [Choice("overlap_seconds", "The old secret stops working", hint, options=_OVERLAPS, required=True)],
        submit="Make a new secret",
        intro=f"This key of {tenant.name} keeps its name, limits and usage.",
        initial=Rotation(),
    )
    return await visit.save(
        form,
        lambda tx: keys.rotate_key(tx, key.id, form.new(Rotation)),
        lambda rotated: _show_secret(visit, form, tenant, rotated, rotated.old_secrets),
    )


@form_view("/keys/{key_id}/revoke", OWNERS)
async def revoke_key(visit: Visit, key_id: str) -> Page:
    key, tenant = await _key(visit, key_id)
    which = f"{'imported ' * key.imported}key of {tenant.name}"
    intro = f"The {which} that ends in {key.hint} stops working within a second, for good."
    intro += " So do its old secrets." * bool(key.old_secrets)
    intro += " The keys that it made go on working." * key.management
    if not key.hint:
        intro = f"This playground refuses to chat as {tenant.name} until an owner restores the key."
    form = _form(tenant, f"Revoke the key {key.name}", submit="Revoke key", intro=intro, is_dangerous=True)
    done = f"The key {key.name} {'had been revoked already' if key.revoked_at else 'is revoked'}."
    return await visit.save(form, lambda tx: keys.revoke_key(tx, key.id), done)


@form_view("/keys/{key_id}/restore", OWNERS)
async def restore_key(visit: Visit, key_id: str) -> Page:
    key, tenant = await _key(visit, key_id)
    intro = f"This playground can chat as {tenant.name} again. The key's limits and what it has spent stay."
    form = _form(tenant, f"Restore the key {key.name}", submit="Restore key", intro=intro)
    done = f"The key {key.name} {'is restored' if key.revoked_at else 'was not revoked'}."
    return await visit.save(form, lambda tx: playground_keys.restore_key(tx, key.id), done)


async def _key(visit: Visit, key_id: str) -> tuple[ListedKey, Tenant]:
    async with visit.read() as tx:
        key = await repository.get_listed_key(tx, key_id, tenant_id=visit.own_tenant_id)
        return key, await repository.get_tenant(tx, key.tenant_id)


async def _issue(visit: Visit, form: Form, tenant: Tenant, *, management: bool = False) -> Page:
    issue = own_keys.issue_own_key if visit.own_tenant_id else keys.issue_key
    return await visit.save(
        form,
        lambda tx: issue(tx, tenant.id, form.new(NewKey, management=management)),
        lambda key: _show_secret(visit, form, tenant, key),
    )


def _common_fields(visit: Visit) -> list[Field | str]:
    return [
        Field("name", "Name", "To tell it from other keys.", required=True),
        Moment("expires_at", "Expires", f"In {visit.zone.key}. Empty is never.", zone=visit.zone),
    ]


def _fields(visit: Visit, tenant: Tenant, current: Limits) -> list[Field | str]:
    return [
        *_common_fields(visit),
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


def _form(tenant: Tenant, *arguments: Any, **options: Any) -> Form:
    return Form(*arguments, back=f"/tenants/{tenant.id}/keys", **options)


def _show_secret(
    visit: Visit, form: Form, tenant: Tenant, key: IssuedKey, old_secrets: Sequence[OldSecret] = ()
) -> Page:
    return visit.show(
        "secret.html",
        form=form,
        title=f"Secret of the key {key.name}",
        about=f"This is a {'management ' * key.management}key of {tenant.name}.",
        secret=key.secret,
        old_secrets=old_secrets,
        advice="Copy it now. It is not stored, so it cannot be shown again.",
    )
