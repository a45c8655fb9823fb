"""The audit log: an append-only record of what operators did."""

from datetime import datetime
from typing import Any, Literal

import msgspec
from msgspec import Struct
from sqlalchemy import JSON, Column, ForeignKey, Index

from saltgate.billing.accounts.repository import of_tenant
from saltgate.billing.accounts.tables import tenants
from saltgate.billing.core.amounts import encode_amount
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.columns import table_of
from saltgate.billing.core.store.transaction import Page, PageRequest, Transaction

Action = Literal[
    "tenant.create",
    "tenant.update",
    "tenant.suspend",
    "tenant.resume",
    "tenant.erase",
    "credit.add",
    "debt.write_off",
    "cache.purge",
    "key.create",
    "key.import",
    "key.update",
    "key.rotate",
    "key.revoke",
    "price.create",
    "price.withdraw",
    "promotion.add",
    "plan.create",
    "plan.update",
    "commitment.create",
    "commitment.update",
    "commitment.cancel",
    "fixed_charge.create",
    "fixed_charge.end",
    "fixed_charge.withdraw",
    "settings.update",
    "invoice.draft",
    "invoice.discard",
    "invoice.finalize",
    "invoice.pay",
    "invoice.void",
    "credit_note.create",
    "top_up.start",
    "model.create",
    "model.update",
    "model.delete",
    "cost.create",
    "cost.end",
    "cost.withdraw",
    "transcript.read",
    "transcript.retention",
    "import.add",
    "replica.add",
    "replica.drain",
    "replica.resume",
    "replica.remove",
    "admin_key.replace",
    "records.prune",
    "database.restore",
    "database.move",
    "user.invite",
    "user.link",
    "user.password",
    "user.update",
    "user.sign_out",
    "user.remove",
]


class AuditEvent(Struct, frozen=True):
    """One change. `target_id` is what was changed, and `details` what was asked for, without secrets."""

    id: str
    actor: str
    action: Action
    tenant_id: str | None
    target_id: str
    details: dict[str, Any]
    created_at: datetime
    before: dict[str, Any]
    target_name: str | None
    currency: str | None


# Triggers, made by its migration, refuse every UPDATE and DELETE.
audit_events = table_of(
    "audit_events",
    AuditEvent,
    Column("tenant_id", ForeignKey(tenants.c.id)),
    Column("before", JSON, nullable=False, server_default="{}"),
    Index(None, "tenant_id", "id"),  # a page of the events about one tenant
)


async def audit(
    tx: Transaction,
    action: Action,
    tenant_id: str | None,
    target_id: str,
    details: Struct | None = None,
    *,
    before: Struct | None = None,
    name: str | None = None,
    currency: str | None = None,
) -> None:
    """Log a change in its own transaction. Services call this, so that no route or command can forget to.

    `details` is what was asked for or done. `before` is the target as it was, or what it replaces: the log
    keeps those of its fields that `details` has too, or all without `details`. Neither may hold a secret.

    `name` is what people call the target. It is needed only if the target's row is gone, or has no `name`,
    `number` or `email`. `currency` is that of the amounts, and is needed only if it is not the tenant's.
    """
    asked, was = (
        msgspec.to_builtins(one, enc_hook=encode_amount) if one else {} for one in (details, before)
    )
    was = {field: value for field, value in was.items() if field in asked or not details}
    event = AuditEvent(
        new_id("aud", tx.now), tx.actor, action, tenant_id, target_id, asked, tx.now, was, name, currency
    )
    await tx.add(audit_events, event)


async def list_events(
    tx: Transaction, page: PageRequest, *, tenant_id: str | None = None
) -> Page[AuditEvent]:
    return await tx.page(audit_events, AuditEvent, page, *await of_tenant(tx, audit_events, tenant_id))
