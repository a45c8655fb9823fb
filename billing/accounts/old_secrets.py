"""The secrets that keys had before they were rotated. Each works until its overlap ends."""

from collections import defaultdict
from datetime import datetime

from sqlalchemy import ColumnElement, select

from saltgate.billing.accounts.schemas import ApiKey, OldSecret
from saltgate.billing.accounts.tables import api_keys, old_secrets
from saltgate.billing.core.store.transaction import Transaction

MOST_WORKING = 5


async def working_secrets(
    tx: Transaction, *of_keys: ColumnElement[bool]
) -> dict[str, dict[bytes, OldSecret]]:
    """The old secrets that still work, by key and then by hash. The first to end come first."""
    old = old_secrets.c
    usable = api_keys.c.revoked_at.is_(None), old.expires_at > tx.now
    query = (
        select(old_secrets).join(api_keys).where(*usable, *of_keys).order_by(old.expires_at, old.rotated_at)
    )
    found: dict[str, dict[bytes, OldSecret]] = defaultdict(dict)
    for row in await tx.connection.execute(query):
        found[row.key_id][row.secret_hash] = OldSecret(row.hint, row.expires_at)
    return found


async def retire_secret(tx: Transaction, key: ApiKey, until: datetime) -> None:
    """Make the locked key's secret an old one. No earlier one outlasts it, so one rotation ends a leak."""
    old = old_secrets.c
    await tx.update(old_secrets, old.key_id == key.id, old.expires_at > until, expires_at=until)
    working = (await working_secrets(tx, api_keys.c.id == key.id))[key.id]
    if len(working) >= MOST_WORKING:
        secret_hash, first = next(iter(working.items()))
        await tx.update(old_secrets, old.secret_hash == secret_hash, expires_at=tx.now)
        limit = f"A key keeps at most {MOST_WORKING} old secrets"
        tx.warn("old_secret_ends", f"{limit}, so the one that ends in {first.hint} stops working now.")
    current = await tx.scalar_one(select(api_keys.c.secret_hash).where(api_keys.c.id == key.id))
    await tx.add(
        old_secrets, OldSecret(key.hint, until), secret_hash=current, key_id=key.id, rotated_at=tx.now
    )
