from datetime import UTC, datetime, timedelta

from msgspec import UnsetType
from msgspec.structs import replace

from billing.accounts import repository
from billing.accounts.credentials import ADMIN_KEY_PREFIX, TENANT_KEY_PREFIX, hash_secret, new_secret
from billing.accounts.limits import Limits, changed, checked_limits
from billing.accounts.schemas import ApiKey, IssuedKey, KeyChange, NewKey, Rotation
from billing.aliases.service import refuse_allowed_aliases
from billing.audit.repository import audit
from billing.errors import ConflictError, InvalidInputError
from billing.fields import checked_label, checked_time
from billing.ids import new_id
from billing.store.transaction import Transaction, values_of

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
    """For the console's own requests, so that usage says who made them. It is made on first use."""
    await repository.get_tenant_locked(tx, tenant_id)
    found = (key for key in await repository.live_keys(tx, tenant_id=tenant_id, name=name) if not key.hint)
    return next(found, None) or await issue_key(tx, tenant_id, NewKey(name), is_secret_shown=False)


async def update_key(tx: Transaction, key_id: str, change: KeyChange) -> ApiKey:
    _check_expiry(tx, change.expires_at)
    await refuse_allowed_aliases(tx, change.limits)
    key = _checked(changed(await _unrevoked(tx, key_id), change))
    await repository.save_key(tx, key)
    await audit(tx, "key.update", key.tenant_id, key.id, change)
    return key


async def rotate_key(tx: Transaction, key_id: str, rotation: Rotation) -> IssuedKey:
    """The key keeps its id, so both secrets count against the same limits."""
    key, secret = await _unrevoked(tx, key_id), new_secret(TENANT_KEY_PREFIX)
    if not key.hint:
        raise ConflictError("This is the playground's key, which has no secret.")
    if key.expires_at and key.expires_at <= tx.now:
        raise ConflictError("This key has expired; change its 'expires_at' first.")
    key = replace(
        key,
        hint=secret[-_HINT_LENGTH:],
        previous_secret_expires_at=tx.now + timedelta(seconds=rotation.overlap_seconds),
    )
    await repository.save_key(tx, key, new_secret_hash=hash_secret(secret))
    await audit(tx, "key.rotate", key.tenant_id, key.id, rotation)
    return IssuedKey(**values_of(key), secret=secret)


async def revoke_key(tx: Transaction, key_id: str) -> ApiKey:
    """Revoking a key again changes nothing."""
    key = await repository.get_key_locked(tx, key_id)
    if key.revoked_at is None:
        await repository.save_key(tx, key := replace(key, revoked_at=tx.now))
        await audit(tx, "key.revoke", key.tenant_id, key.id)
    return key


async def replace_admin_key(tx: Transaction) -> str:
    """Returns the new secret. The old one stops working."""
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
        raise InvalidInputError(
            "'expires_at' is in the past; revoke a key to end it now.", param="expires_at"
        )


def _checked(key: ApiKey) -> ApiKey:
    return replace(
        key,
        name=checked_label(key.name, "name"),
        limits=checked_limits(key.limits),
        expires_at=key.expires_at and key.expires_at.astimezone(UTC),
    )
