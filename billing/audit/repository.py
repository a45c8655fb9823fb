import msgspec
from msgspec import Struct

from billing.accounts.repository import of_tenant
from billing.amounts import encode_amount
from billing.audit.schemas import Action, AuditEvent
from billing.audit.tables import audit_events
from billing.ids import new_id
from billing.store.transaction import Page, PageRequest, Transaction


async def audit(
    tx: Transaction, action: Action, tenant_id: str | None, target_id: str, asked: Struct | None = None
) -> None:
    """Services call this, so that no route or command can forget it, and it commits with the change."""
    details = msgspec.to_builtins(asked, enc_hook=encode_amount) if asked else {}
    event = AuditEvent(new_id("aud", tx.now), tx.actor, action, tenant_id, target_id, details, tx.now)
    await tx.add(audit_events, event)


async def list_events(
    tx: Transaction, page: PageRequest, *, tenant_id: str | None = None
) -> Page[AuditEvent]:
    return await tx.page(audit_events, AuditEvent, page, *await of_tenant(tx, audit_events, tenant_id))
