"""What earlier imports added, from the audit log.

Names, external ids and secrets can all change afterwards, and a model can be deleted. So the rows themselves
cannot show whether importing one again would double it, or undo what the operator did.
"""

import hashlib
from dataclasses import dataclass
from typing import Literal, Self

from msgspec import Struct

from saltgate.billing.accounts.audit import AuditEvent, audit, audit_events
from saltgate.billing.core.store.transaction import Transaction

Kind = Literal["model", "tenant", "key"]


class _Origin(Struct, frozen=True):
    """The other gateway's id is hashed, since it may be a person's address and the log is never erased."""

    kind: Kind
    fingerprint: str


@dataclass(frozen=True)
class ImportHistory:
    _ids: dict[_Origin, str]

    @classmethod
    async def read(cls, tx: Transaction) -> Self:
        events = await tx.all(audit_events, AuditEvent, audit_events.c.action == "import.add")
        return cls({_Origin(**event.details): event.target_id for event in events})

    def id_of(self, kind: Kind, source_id: str) -> str | None:
        return self._ids.get(_origin(kind, source_id))


async def note_import(
    tx: Transaction, kind: Kind, source_id: str, target_id: str, tenant_id: str | None = None
) -> None:
    await audit(tx, "import.add", tenant_id, target_id, _origin(kind, source_id))


def _origin(kind: Kind, source_id: str) -> _Origin:
    return _Origin(kind, hashlib.sha256(source_id.encode()).hexdigest()[:32])
