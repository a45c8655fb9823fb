"""Issuing, importing, changing, rotating and revoking API keys."""

import re
from datetime import UTC, datetime, timedelta

from msgspec import UnsetType
from msgspec.structs import replace

from saltgate.billing.accounts import repository
from saltgate.billing.accounts.aliases import refuse_allowed_aliases
from saltgate.billing.accounts.audit import audit
from saltgate.billing.accounts.credentials import ADMIN_KEY_PREFIX, TENANT_KEY_PREFIX, hash_secret, new_secret
from saltgate.billing.accounts.limits import Limits, checked_limits
from saltgate.billing.accounts.old_secrets import retire_secret
from saltgate.billing.accounts.schemas import ApiKey, IssuedKey, KeyChange, NewKey, RotatedKey, Rotation
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.core.fields import checked_label, checked_time, with_changes
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.installation import lock_installation
from saltgate.billing.core.store.transaction import Transaction, values_of

_HINT_LENGTH = 4
_SHA256 = re.compile(r"[0-9a-fA-F]{64}")


class _Rotated(Rotation, frozen=True):
    hint: str = ""


async def issue_key(
    tx: Transaction, tenant_id: str, new: NewKey, *, is_secret_shown: bool = True
) -> IssuedKey:
    secret = new_secret(TENANT_KEY_PREFIX)
    hint = secret[-_HINT_LENGTH:] if is_secret_shown else ""
    key = await _add_key(tx, tenant_id, new, hash_secret(secret), hint, imported=False)
    await audit(tx, "key.create", key.tenant_id, key.id, new)
    return IssuedKey(**values_of(key), secret=secret)


async def import_key(
    tx: Transaction,
    tenant_id: str,
    new: NewKey,
    secret_sha256: str,
    *,
    fixed_admin_hash: bytes | None,
    hint: str = "",
) -> ApiKey:
    """Add a key whose secret was made elsewhere. `fixed_admin_hash` is of an admin key from the settings.

    `hint` is the end of the secret, if that is known. This is for the operator alone: a tenant could choose a
    weak secret, or test guesses at other tenants' secrets.
    """
    await repository.get_tenant_locked(tx, tenant_id)
    await lock_installation(tx)  # so that of two imports of one secret, the second sees the first
    secret_hash = await checked_secret_hash(tx, secret_sha256, fixed_admin_hash)
    if known := await repository.key_with_hash(tx, secret_hash):
        raise ConflictError(
            f"'secret_sha256' is already known, from {known.id} of {known.tenant_id}.", param="secret_sha256"
        )
    hint = checked_label(hint[-_HINT_LENGTH:].rjust(_HINT_LENGTH, "?"), "hint")
    key = await _add_key(tx, tenant_id, new, secret_hash, hint, imported=True)
    await audit(tx, "key.import", key.tenant_id, key.id, new)
    return key


async def checked_secret_hash(tx: Transaction, secret_sha256: str, fixed_admin_hash: bytes | None) -> bytes:
    """The hash, if it is one that a tenant's key may have."""
    if not _SHA256.fullmatch(secret_sha256):  # not quoted, since it may be the secret itself
        raise InvalidInputError.of("secret_sha256", "must be the SHA-256 of the key, as 64 hex digits.")
    secret_hash = bytes.fromhex(secret_sha256)
    if secret_hash in (hash_secret(""), hash_secret("\n")):
        raise InvalidInputError.of("secret_sha256", "is the hash of an empty string; the key was not read.")
    if secret_hash == fixed_admin_hash or await repository.was_ever_admin_key(tx, secret_hash):
        raise InvalidInputError.of("secret_sha256", "is the hash of an admin key, which no tenant may have.")
    return secret_hash


async def update_key(tx: Transaction, key_id: str, change: KeyChange) -> ApiKey:
    _check_expiry(tx, change.expires_at)
    await refuse_allowed_aliases(tx, change.limits)
    before = await _unrevoked(tx, key_id)
    key = _checked(with_changes(before, change))
    if not key.hint and key.name != before.name:
        raise InvalidInputError.of("name", "cannot change, since the playground finds its key by it.")
    await repository.save_key(tx, key)
    await audit(tx, "key.update", key.tenant_id, key.id, change, before=before)
    return key


async def rotate_key(tx: Transaction, key_id: str, rotation: Rotation) -> RotatedKey:
    """Give the key a new secret. It keeps its id, so all its secrets count against the same limits."""
    before, secret = await _unrevoked(tx, key_id), new_secret(TENANT_KEY_PREFIX)
    if not before.hint:
        raise ConflictError("This is the playground's key, which has no secret.")
    if before.expires_at and before.expires_at <= tx.now:
        raise ConflictError("This key has expired; change its 'expires_at' first.")
    await retire_secret(tx, before, until := tx.now + timedelta(seconds=rotation.overlap_seconds))
    key = replace(before, hint=secret[-_HINT_LENGTH:], imported=False, previous_secret_expires_at=until)
    await repository.save_key(tx, key, secret_hash=hash_secret(secret))
    done = _Rotated(rotation.overlap_seconds, key.hint)
    await audit(tx, "key.rotate", key.tenant_id, key.id, done, before=before)
    return RotatedKey(**values_of(await repository.get_listed_key(tx, key.id)), secret=secret)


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


async def _add_key(
    tx: Transaction, tenant_id: str, new: NewKey, secret_hash: bytes, hint: str, *, imported: bool
) -> ApiKey:
    _check_expiry(tx, new.expires_at)
    await refuse_allowed_aliases(tx, new.limits)
    key = ApiKey(
        id=new_id("key", tx.now),
        tenant_id=(await repository.get_tenant(tx, tenant_id)).id,
        name=new.name,
        hint=hint,
        limits=new.limits or Limits(),
        created_at=tx.now,
        expires_at=new.expires_at,
        revoked_at=None,
        previous_secret_expires_at=None,
        imported=imported,
        transcript_access=new.transcript_access,
        management=new.management,
    )
    await repository.add_key(tx, key := _checked(key), secret_hash)
    return key


async def _unrevoked(tx: Transaction, key_id: str) -> ApiKey:
    key = await repository.get_key_locked(tx, key_id)
    if key.revoked_at:
        advice = "make a new one instead" if key.hint else "restore it first"
        raise ConflictError(f"This key was revoked; {advice}.")
    return key


def _check_expiry(tx: Transaction, expires_at: datetime | UnsetType | None) -> None:
    if expires_at and checked_time(expires_at, "expires_at") <= tx.now:
        raise InvalidInputError.of("expires_at", "is in the past; revoke a key to end it now.")


def _checked(key: ApiKey) -> ApiKey:
    if key.management and key.transcript_access:
        raise InvalidInputError.of("transcript_access", "is not for a management key; use an ordinary one.")
    if key.management and checked_limits(key.limits) != Limits():
        raise InvalidInputError.of("limits", "are not for a management key, which calls no model.")
    return replace(
        key,
        name=checked_label(key.name, "name"),
        limits=checked_limits(key.limits),
        expires_at=key.expires_at and key.expires_at.astimezone(UTC),
    )
