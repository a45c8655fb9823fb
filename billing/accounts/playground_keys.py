"""The keys of the console's own requests, so that usage says who made them.

They have no secret. A tenant keeps each for good, since a new one would have no limits and no spending.
"""

from msgspec.structs import replace

from saltgate.billing.accounts import repository
from saltgate.billing.accounts.audit import audit
from saltgate.billing.accounts.keys import issue_key
from saltgate.billing.accounts.schemas import ApiKey, NewKey
from saltgate.billing.accounts.tables import api_keys
from saltgate.billing.core.errors import ConflictError
from saltgate.billing.core.store.transaction import Transaction, matching


async def playground_key(tx: Transaction, tenant_id: str, name: str) -> ApiKey:
    """Get the key, or make it when it is first needed. Raises if it has ended."""
    await repository.get_tenant_locked(tx, tenant_id)
    if (key := await _newest(tx, tenant_id, name)) is None:
        return await issue_key(tx, tenant_id, NewKey(name), is_secret_shown=False)
    if key.revoked_at:
        raise ConflictError(f"The key {name} was revoked. To chat here again, restore it under API keys.")
    if key.expires_at and key.expires_at <= tx.now:
        raise ConflictError(f"The key {name} has expired. To chat here again, edit it under API keys.")
    return key


async def restore_key(tx: Transaction, key_id: str) -> ApiKey:
    """Undo a revocation, with the key's limits and what it has spent. Doing it again changes nothing."""
    key = await repository.get_key_locked(tx, key_id)
    if key.hint:
        raise ConflictError("Only the playground's key can be restored. A revoked secret never works again.")
    if key != await _newest(tx, key.tenant_id, key.name):
        raise ConflictError("The playground has a newer key of this name, and uses that.")
    if key.revoked_at:
        await repository.save_key(tx, key := replace(key, revoked_at=None))
        await audit(tx, "key.restore", key.tenant_id, key.id)
    return key


async def _newest(tx: Transaction, tenant_id: str, name: str) -> ApiKey | None:
    return await tx.first(api_keys, ApiKey, *matching(api_keys, tenant_id=tenant_id, name=name, hint=""))
