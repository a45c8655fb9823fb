"""The audit log: an append-only record of what operators did."""

from datetime import datetime
from typing import Any, Literal

import msgspec
from msgspec import Struct
from sqlalchemy import Column, ForeignKey, Index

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


# Triggers, made by its migration, refuse every UPDATE and DELETE.
audit_events = table_of(
    "audit_events",
    AuditEvent,
    Column("tenant_id", ForeignKey(tenants.c.id)),
    Index(None, "tenant_id", "id"),  # a page of the events about one tenant
)


async def audit(
    tx: Transaction, action: Action, tenant_id: str | None, target_id: str, asked: Struct | None = None
) -> None:
    """Log a change in its own transaction. Services call this, so that no route or command can forget to."""
    details = msgspec.to_builtins(asked, enc_hook=encode_amount) if asked else {}
    event = AuditEvent(new_id("aud", tx.now), tx.actor, action, tenant_id, target_id, details, tx.now)
    await tx.add(audit_events, event)


async def list_events(
    tx: Transaction, page: PageRequest, *, tenant_id: str | None = None
) -> Page[AuditEvent]:
    return await tx.page(audit_events, AuditEvent, page, *await of_tenant(tx, audit_events, tenant_id))
