"""The workers that may have requests running, and the admission store in which each keeps its holds.

It tells who must be heard from before limits are rebuilt, and keeps two stores from spending one credit.
"""

import socket
from collections.abc import Collection
from datetime import datetime
from pathlib import Path

from msgspec import Struct
from sqlalchemy import select

from saltgate.billing.core.cipher import Cipher
from saltgate.billing.core.errors import ConflictError
from saltgate.billing.core.store.columns import table_of
from saltgate.billing.core.store.installation import lock_installation
from saltgate.billing.core.store.transaction import Transaction, values_of

SHARE_THE_KEY = "Give every server and command the same SALTGATE_ENCRYPTION_KEY."


class RegisteredWorker(Struct, frozen=True):
    """A worker's row, whose `expires_at` it keeps extending. Release 0.1.0, on Redis, wrote only the id."""

    id: str
    store_id: str | None
    host: str | None
    spool_folder: str | None
    expires_at: datetime | None


workers = table_of("workers", RegisteredWorker)


async def read_locked(tx: Transaction) -> list[RegisteredWorker]:
    """Read all workers, and keep others from doing so, and so from registering, until commit."""
    await lock_installation(tx)
    return await tx.all(workers, RegisteredWorker)


async def register(tx: Transaction, worker: RegisteredWorker) -> None:
    await tx.put(workers, worker)


async def renew(tx: Transaction, worker: RegisteredWorker) -> bool:
    """Update a worker's row, or return false if it has been deregistered."""
    return await tx.update(workers, workers.c.id == worker.id, **values_of(worker)) > 0


async def deregister(tx: Transaction, worker_ids: Collection[str]) -> None:
    await tx.delete(workers, workers.c.id.in_(worker_ids))


async def registered_ids(tx: Transaction) -> list[str]:
    return list(await tx.connection.scalars(select(workers.c.id)))


async def check_all_servers_have(tx: Transaction, cipher: Cipher) -> None:
    """Refuse an encryption key from a data folder that some running server does not use."""
    folder = cipher.data_dir.expanduser().resolve()
    for one in [] if cipher.given else await tx.all(workers, RegisteredWorker, workers.c.expires_at > tx.now):
        if one.host != socket.gethostname() or not Path(one.spool_folder or "").is_relative_to(folder):
            raise ConflictError(
                f"A server on {one.host} has another data folder, and could not read the key. {SHARE_THE_KEY}"
            )
