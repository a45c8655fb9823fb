"""Issuing, changing, rotating and revoking API keys."""

from datetime import UTC, datetime, timedelta

from msgspec import UnsetType
from msgspec.structs import replace

from saltgate.billing.accounts import repository
from saltgate.billing.accounts.aliases import refuse_allowed_aliases
from saltgate.billing.accounts.audit import audit
from saltgate.billing.accounts.credentials import ADMIN_KEY_PREFIX, TENANT_KEY_PREFIX, hash_secret, new_secret
from saltgate.billing.accounts.limits import Limits, checked_limits
from saltgate.billing.accounts.schemas import ApiKey, IssuedKey, KeyChange, NewKey, Rotation
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.core.fields import checked_label, checked_time, with_changes
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.transaction import Transaction, values_of

_HINT_LENGTH = 4


async def issue_key(
    tx: Transaction, tenant_id: str, new: NewKey, *, is_secret_shown: bool = True
) -> IssuedKey:
    _check_expiry(tx, new.expires_at)
    await refuse_allowed_aliases(tx, new.limits)
    tenant = await repository.get_tenant(tx, tenant_id)
    secret = new_secret(TENANT_KEY_PREFIX)
    key = ApiKey(
        id=new_id("key", tx.now),
        tenant_id=tenant.id,
        name=new.name,
        hint=secret[-_HINT_LENGTH:] if is_secret_shown else "",
        limits=new.limits or Limits(),
        created_at=tx.now,
        expires_at=new.expires_at,
        revoked_at=None,
        previous_secret_expires_at=None,
    )
    await repository.add_key(tx, key := _checked(key), hash_secret(secret))
    await audit(tx, "key.create", key.tenant_id, key.id, new)
    return IssuedKey(**values_of(key), secret=secret)


async def key_without_secret(tx: Transaction, tenant_id: str, name: str) -> ApiKey:
    """Get or make the key for the console's own requests, so that usage says who made them."""
    await repository.get_tenant_locked(tx, tenant_id)
    found = (key for key in await repository.live_keys(tx, tenant_id=tenant_id, name=name) if not key.hint)
    return next(found, None) or await issue_key(tx, tenant_id, NewKey(name), is_secret_shown=False)


async def update_key(tx: Transaction, key_id: str, change: KeyChange) -> ApiKey:
    _check_expiry(tx, change.expires_at)
    await refuse_allowed_aliases(tx, change.limits)
    key = _checked(with_changes(await _unrevoked(tx, key_id), change))
    await repository.save_key(tx, key)
    await audit(tx, "key.update", key.tenant_id, key.id, change)
    return key


async def rotate_key(tx: Transaction, key_id: str, rotation: Rotation) -> IssuedKey:
    """Give the key a new secret. It keeps its id, so both secrets count against the same limits."""
    key, secret = await _unrevoked(tx, key_id), new_secret(TENANT_KEY_PREFIX)
    if not key.hint:
        raise ConflictError("This is the playground's key, which has no secret.")
    if key.expires_at and key.expires_at <= tx.now:
        raise ConflictError("This key has expired; change its 'expires_at' first.")
    overlap_ends_at = tx.now + timedelta(seconds=rotation.overlap_seconds)
    key = replace(key, hint=secret[-_HINT_LENGTH:], previous_secret_expires_at=overlap_ends_at)
    await repository.save_key(tx, key, new_secret_hash=hash_secret(secret))
    await audit(tx, "key.rotate", key.tenant_id, key.id, rotation)
    return IssuedKey(**values_of(key), secret=secret)


async def revoke_key(tx: Transaction, key_id: str) -> ApiKey:
    """End the key now. Revoking it again changes nothing."""
    key = await repository.get_key_locked(tx, key_id)
    if key.revoked_at is None:
        await repository.save_key(tx, key := replace(key, revoked_at=tx.now))
        await audit(tx, "key.revoke", key.tenant_id, key.id)
    return key


async def replace_admin_key(tx: Transaction) -> str:
    """Make a new operator key, end the old one, and return the new secret."""
    key_id, secret = new_id("adm", tx.now), new_secret(ADMIN_KEY_PREFIX)
    await repository.set_admin_key_hash(tx, key_id, hash_secret(secret))
    await audit(tx, "admin_key.replace", None, key_id)
    return secret


async def _unrevoked(tx: Transaction, key_id: str) -> ApiKey:
    key = await repository.get_key_locked(tx, key_id)
    if key.revoked_at:
        raise ConflictError("This key was revoked; make a new one instead.")
    return key


def _check_expiry(tx: Transaction, expires_at: datetime | UnsetType | None) -> None:
    if expires_at and checked_time(expires_at, "expires_at") <= tx.now:
        raise InvalidInputError.of("expires_at", "is in the past; revoke a key to end it now.")


def _checked(key: ApiKey) -> ApiKey:
    return replace(
        key,
        name=checked_label(key.name, "name"),
        limits=checked_limits(key.limits),
        expires_at=key.expires_at and key.expires_at.astimezone(UTC),
    )
