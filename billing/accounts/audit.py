"""The audit log: an append-only record of what operators did."""

from datetime import datetime
from typing import Any, Literal

from msgspec import Struct
from sqlalchemy import JSON, Column, ForeignKey, Index

from saltgate.billing.accounts.audit_fields import as_json, fields_of, money_paths
from saltgate.billing.accounts.audit_names import ids_in, look_up
from saltgate.billing.accounts.tables import tenants
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.columns import table_of
from saltgate.billing.core.store.transaction import Transaction

Action = Literal[
    "tenant.create",
    "tenant.update",
    "tenant.suspend",
    "tenant.resume",
    "tenant.erase",
    "end_user.erase",
    "credit.add",
    "debt.write_off",
    "cache.purge",
    "key.create",
    "key.import",
    "key.update",
    "key.rotate",
    "key.revoke",
    "key.restore",
    "alert_rule.create",
    "alert_rule.update",
    "alert_rule.rotate",
    "alert_rule.test",
    "alert_rule.delete",
    "end_user_default_budget.update",
    "end_user_budget.set",
    "end_user_budget.remove",
    "price.create",
    "price.end",
    "price.cancel_end",
    "price.withdraw",
    "discount.create",
    "discount.end",
    "discount.cancel_end",
    "discount.withdraw",
    "promotion.add",
    "promotion.reverse",
    "plan.create",
    "plan.update",
    "plan.correct",
    "commitment.create",
    "commitment.update",
    "commitment.cancel",
    "fixed_charge.create",
    "fixed_charge.end",
    "fixed_charge.withdraw",
    "settings.update",
    "brand.update",
    "sign_up.configure",
    "sign_up.approve",
    "sign_up.decline",
    "invoice.draft",
    "invoice.update",
    "invoice.discard",
    "invoice.finalize",
    "invoice.pay",
    "invoice.void",
    "credit_note.create",
    "credit_note.reverse",
    "payment.reverse",
    "top_up.start",
    "card.request",
    "card.save",
    "card.remove",
    "auto_top_up.set",
    "auto_top_up.turn_off",
    "auto_top_up.stop",
    "model.create",
    "model.update",
    "model.delete",
    "cost.create",
    "cost.end",
    "cost.cancel_end",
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
    "sign_in_rules.update",
    "sign_in_provider.set",
    "sign_in_provider.remove",
    "sign_in_domain.confirm",
    "sign_in_domain.prove",
    "mail.test",
    "mail.retry",
    "user.invite",
    "user.link",
    "user.password",
    "user.update",
    "user.sign_out",
    "user.bind",
    "user.codes_on",
    "user.codes_off",
    "user.codes_reset",
    "user.recovery_codes",
    "user.recover",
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
    names: dict[str, str]  # by id, as things were called then
    money_paths: list[list[str]] | None  # null in events of 0.1.0
    currency: str | None


# Triggers, made by its migration, refuse every UPDATE and DELETE.
audit_events = table_of(
    "audit_events",
    AuditEvent,
    Column("tenant_id", ForeignKey(tenants.c.id)),
    Column("before", JSON, nullable=False, server_default="{}"),
    Column("names", JSON, nullable=False, server_default="{}"),
    Column("money_paths", JSON, nullable=False, server_default="null"),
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
    keeps those of its fields that `details` has too, or all without `details`. Secrets are left out.

    `name` is what people call the target, and is needed only if `audit_names.py` cannot find that.
    `currency` is that of the amounts, and is needed only if it is neither the target's nor the tenant's.
    """
    asked, was = fields_of(details), fields_of(before, like=details)
    named = await look_up(tx, {target_id, tx.actor.removeprefix("key:"), *ids_in(asked, was)})
    names = {thing_id: one.name for thing_id, one in named.items() if one.name}
    event = AuditEvent(
        id=new_id("aud", tx.now),
        actor=tx.actor,
        action=action,
        tenant_id=tenant_id,
        target_id=target_id,
        details=as_json(asked),
        created_at=tx.now,
        before=as_json(was),
        names=names | ({target_id: name} if name else {}),
        money_paths=money_paths(asked, was),
        currency=currency or asked.get("currency") or getattr(before, "currency", None),
    )
    await tx.add(audit_events, event)
