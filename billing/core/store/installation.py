"""The one row that belongs to the installation as a whole."""

import hmac
import secrets

from sqlalchemy import BigInteger, Boolean, Column, Integer, LargeBinary, Table, Text, false, select

from saltgate.billing.core.errors import StoreError
from saltgate.billing.core.store.columns import metadata
from saltgate.billing.core.store.transaction import Transaction

installation = Table(
    "installation",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("salt_secret", LargeBinary, nullable=False),
    Column("revision", BigInteger, nullable=False),
    Column("is_demo", Boolean, nullable=False, server_default=false()),
    Column("restore_id", Text, nullable=False, server_default=""),
    Column("sends_mail", Boolean, nullable=False, server_default=false()),
    Column("public_url", Text),
)


async def salt_secret(tx: Transaction) -> bytes:
    return bytes(await tx.scalar_one(select(installation.c.salt_secret)))


async def installation_id(tx: Transaction) -> str:
    """A public id for this database, which names what belongs to it in Redis and in the data folder."""
    return hmac.digest(await salt_secret(tx), b"installation id", "sha256")[:8].hex()


async def restore_id(tx: Transaction) -> str:
    """An id that changes with each restore, since that may turn back totals that otherwise only rise."""
    return str(await tx.scalar_one(select(installation.c.restore_id)))


async def mark_as_restored(tx: Transaction) -> None:
    await tx.update(installation, restore_id=secrets.token_hex(4))


async def pool_key(tx: Transaction, model: str) -> bytes:
    """The secret by which gateways and the model's replicas authenticate each other."""
    return hmac.digest(await salt_secret(tx), b"pool " + model.encode(), "sha256")


async def is_demo(tx: Transaction) -> bool:
    """Whether the database was filled with synthetic data."""
    return bool(await tx.connection.scalar(select(installation.c.is_demo)))


async def mark_as_demo(tx: Transaction) -> None:
    await tx.update(installation, is_demo=True)


async def record_mail_setup(tx: Transaction, url: str | None, *, sends: bool) -> None:
    """Store what a starting server's settings say, so that commands queue mail and make links as it does."""
    await tx.update(installation, public_url=url, sends_mail=sends)


async def sends_mail(tx: Transaction) -> bool:
    return bool(await tx.connection.scalar(select(installation.c.sends_mail)))


async def public_url(tx: Transaction) -> str | None:
    url: str | None = await tx.connection.scalar(select(installation.c.public_url))
    return url


async def current_revision(tx: Transaction, of_restore: str | None = None) -> int:
    """The latest revision. Raises `StoreError` after a restore other than `of_restore`, which resets them."""
    row = (await tx.connection.execute(select(installation.c.revision, installation.c.restore_id))).one()
    if of_restore not in (None, row.restore_id):
        raise StoreError("the database has been restored since this server started; restart the server")
    return int(row.revision)


async def lock_installation(tx: Transaction) -> None:
    """Wait for, and until commit keep out, others that lock it or take a revision."""
    await tx.connection.execute(select(installation.c.id).with_for_update())


async def next_revision(tx: Transaction) -> int:
    """The number to stamp on a row that workers cache.

    The update locks the row until commit, so revisions become visible in order and a worker skips none.
    """
    bump = installation.update().values(revision=installation.c.revision + 1)
    return int(await tx.scalar_one(bump.returning(installation.c.revision)))
