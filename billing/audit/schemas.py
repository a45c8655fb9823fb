from datetime import datetime
from typing import Any, Literal

from msgspec import Struct

Action = Literal[
    "tenant.create",
    "tenant.update",
    "tenant.suspend",
    "tenant.resume",
    "tenant.erase",
    "credit.add",
    "cache.purge",
    "key.create",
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
    """`target_id` is what was made or changed, and `details` what was asked for. Never a secret."""

    id: str
    actor: str
    action: Action
    tenant_id: str | None
    target_id: str
    details: dict[str, Any]
    created_at: datetime
