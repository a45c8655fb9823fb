"""What a tenant may do to its own keys: how many it may make, and what a management key may touch."""

from datetime import timedelta

from msgspec import UNSET
from sqlalchemy import func, select

from saltgate.billing.accounts import keys, repository
from saltgate.billing.accounts.audit_counts import count_recent
from saltgate.billing.accounts.schemas import ApiKey, IssuedKey, KeyChange, NewKey, RotatedKey, Rotation
from saltgate.billing.accounts.tables import api_keys
from saltgate.billing.core.errors import ConflictError, ForbiddenError, TooManyAttemptsError
from saltgate.billing.core.store.transaction import Transaction

MOST_KEYS = 1000
MOST_SECRETS_A_DAY = 2000  # every worker remembers each one


async def issue_own_key(tx: Transaction, tenant_id: str, new: NewKey) -> IssuedKey:
    """Issue a key within the bounds for a tenant's owners and management keys. The operator has none."""
    await repository.get_tenant_locked(tx, tenant_id)
    unrevoked = api_keys.c.tenant_id == tenant_id, api_keys.c.revoked_at.is_(None)
    if await tx.scalar_one(select(func.count()).where(*unrevoked)) >= MOST_KEYS:
        raise ConflictError(f"A tenant can have {MOST_KEYS:,} keys, expired ones included. Revoke one first.")
    await _check_pace(tx, tenant_id)
    return await keys.issue_key(tx, tenant_id, new)


async def issue_managed_key(tx: Transaction, tenant_id: str, new: NewKey) -> IssuedKey:
    if new.management:
        raise _for_owners("make a management key", "management")
    if new.transcript_access:
        raise _for_owners("grant access to transcripts", "transcript_access")
    return await issue_own_key(tx, tenant_id, new)


async def update_managed_key(tx: Transaction, tenant_id: str, key_id: str, change: KeyChange) -> ApiKey:
    key = await _managed(tx, tenant_id, key_id)
    if change.transcript_access and not key.transcript_access:
        raise _for_owners("grant access to transcripts", "transcript_access")
    if key.transcript_access and change.expires_at not in (UNSET, key.expires_at):
        raise _for_owners("change when a key with access to transcripts expires", "expires_at")
    return await keys.update_key(tx, key.id, change)


async def rotate_managed_key(tx: Transaction, tenant_id: str, key_id: str, rotation: Rotation) -> RotatedKey:
    if (await _managed(tx, tenant_id, key_id)).transcript_access:  # the answer has the new secret
        raise _for_owners("rotate a key with access to transcripts")
    await _check_pace(tx, tenant_id)
    return await keys.rotate_key(tx, key_id, rotation)


async def revoke_managed_key(tx: Transaction, tenant_id: str, key_id: str) -> ApiKey:
    return await keys.revoke_key(tx, (await _managed(tx, tenant_id, key_id)).id)


async def _managed(tx: Transaction, tenant_id: str, key_id: str) -> ApiKey:
    """Lock and return a key that a management key of the tenant may change."""
    await repository.get_tenant_locked(tx, tenant_id)
    key = await repository.get_key(tx, key_id, tenant_id=tenant_id)
    if key.management:
        raise _for_owners("change a management key")
    if not key.hint:
        raise _for_owners("change the playground's key")
    return key


async def _check_pace(tx: Transaction, tenant_id: str) -> None:
    if await count_recent(tx, tenant_id, timedelta(days=1), "key.create", "key.rotate") >= MOST_SECRETS_A_DAY:
        raise TooManyAttemptsError(
            f"A tenant can make or rotate {MOST_SECRETS_A_DAY:,} keys in 24 hours. Try again later."
        )


def _for_owners(deed: str, param: str | None = None) -> ForbiddenError:
    return ForbiddenError(f"A management key cannot {deed}. An owner can, in the portal.", param=param)
