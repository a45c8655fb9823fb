from sqlalchemy import ColumnElement, select

from billing.accounts.credentials import hash_secret
from billing.errors import NotFoundError
from billing.store.transaction import Transaction, matching
from billing.users.schemas import Session, User
from billing.users.tables import password_attempts, sessions, users


async def get_user(tx: Transaction, user_id: str, *, tenant_id: str | None = None) -> User:
    return await tx.get(users, User, user_id, *matching(users, tenant_id=tenant_id))


async def find_user(tx: Transaction, email: str) -> User | None:
    return await _first(tx, users.c.email == email.strip().lower())


async def user_with_link(tx: Transaction, token: str) -> User:
    is_live = users.c.link_expires_at > tx.now
    if user := await _first(tx, users.c.link_hash == hash_secret(token), is_live):
        return user
    raise NotFoundError("This link was used, has expired or was replaced. Ask for a new one.")


async def list_users(tx: Transaction, tenant_id: str | None) -> list[User]:
    """One tenant's, or else the operator's."""
    return await tx.all(users, User, users.c.tenant_id == tenant_id, users.c.email.is_not(None))


async def password_hash_of(tx: Transaction, user_id: str) -> str | None:
    query = select(users.c.password_hash).where(users.c.id == user_id).with_for_update()
    found: str | None = await tx.connection.scalar(query)
    return found


async def delete_users(tx: Transaction, *where: ColumnElement[bool]) -> None:
    await tx.connection.execute(
        sessions.delete().where(sessions.c.user_id.in_(select(users.c.id).where(*where)))
    )
    await tx.connection.execute(users.delete().where(*where))


async def find_session(tx: Transaction, secret: str) -> Session | None:
    its = sessions.c.secret_hash == hash_secret(secret), sessions.c.expires_at > tx.now
    return next(iter(await tx.all(sessions, Session, *its)), None)


async def list_sessions(tx: Transaction, user_id: str) -> list[Session]:
    return await tx.all(sessions, Session, sessions.c.user_id == user_id, sessions.c.expires_at > tx.now)


async def end_sessions(tx: Transaction, user_id: str, session_id: str | None = None) -> None:
    """One of the user's, or all."""
    await tx.connection.execute(sessions.delete().where(*matching(sessions, user_id=user_id, id=session_id)))


async def delete_expired_sign_ins(tx: Transaction) -> None:
    await tx.connection.execute(sessions.delete().where(sessions.c.expires_at <= tx.now))
    await tx.connection.execute(password_attempts.delete().where(password_attempts.c.until <= tx.now))
    await delete_users(tx, users.c.email.is_(None), users.c.link_expires_at <= tx.now)


async def _first(tx: Transaction, *where: ColumnElement[bool]) -> User | None:
    return next(iter(await tx.all(users, User, *where)), None)
