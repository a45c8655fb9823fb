"""How often a tenant has done something lately. The audit log knows, also of things since deleted."""

from datetime import timedelta

from sqlalchemy import func, select

from saltgate.billing.accounts.audit import Action, audit_events
from saltgate.billing.core.ids import ids_from
from saltgate.billing.core.store.transaction import Transaction


async def count_recent(tx: Transaction, tenant_id: str, span: timedelta, *actions: Action) -> int:
    event = audit_events.c
    recent = event.tenant_id == tenant_id, event.id >= ids_from("aud", tx.now - span)
    return int(await tx.scalar_one(select(func.count()).where(*recent, event.action.in_(actions))))
