from sqlalchemy import ColumnElement, select

from saltgate.billing.accounts.credentials import hash_secret
from saltgate.billing.core.errors import NotFoundError
from saltgate.billing.core.store.transaction import Transaction, matching
from saltgate.billing.users.schemas import Session, User, UserAccount
from saltgate.billing.users.tables import password_attempts, sessions, users


async def get_user(tx: Transaction, user_id: str, *, tenant_id: str | None = None) -> User:
    return await tx.get(users, User, user_id, *matching(users, tenant_id=tenant_id))


async def users_with_email(tx: Transaction, email: str) -> list[User]:
    return await tx.all(users, User, users.c.email == email.strip().lower())


async def accounts_of(tx: Transaction, email: str) -> list[UserAccount]:
    has_joined = users.c.email == email.strip().lower(), users.c.password_hash.is_not(None)
    query = select(*users.c[User.__struct_fields__], users.c.password_hash).where(*has_joined)
    rows = await tx.connection.execute(query.order_by(users.c.id))
    return [UserAccount(User(*row[:-1]), row[-1]) for row in rows]


async def user_with_link(tx: Transaction, token: str) -> User:
    is_live = users.c.link_expires_at > tx.now
    if user := await tx.first(users, User, users.c.link_hash == hash_secret(token), is_live):
        return user
    raise NotFoundError("This link was used, has expired or was replaced. Ask for a new one.")


async def list_users(tx: Transaction, tenant_id: str | None) -> list[User]:
    """A tenant's users, or without one the operator's."""
    return await tx.all(users, User, users.c.tenant_id == tenant_id, users.c.email.is_not(None))


async def password_hash_of(tx: Transaction, user_id: str) -> str | None:
    query = select(users.c.password_hash).where(users.c.id == user_id).with_for_update()
    found: str | None = await tx.connection.scalar(query)
    return found


async def delete_users(tx: Transaction, *where: ColumnElement[bool]) -> None:
    await tx.delete(sessions, sessions.c.user_id.in_(select(users.c.id).where(*where)))
    await tx.delete(users, *where)


async def find_session(tx: Transaction, secret: str) -> Session | None:
    its = sessions.c.secret_hash == hash_secret(secret), sessions.c.expires_at > tx.now
    return await tx.first(sessions, Session, *its)


async def list_sessions(tx: Transaction, user_id: str) -> list[Session]:
    return await tx.all(sessions, Session, sessions.c.user_id == user_id, sessions.c.expires_at > tx.now)


async def end_sessions(tx: Transaction, user_id: str, session_id: str | None = None) -> int:
    """End one of the user's sessions, or all, and return their number."""
    return await tx.delete(sessions, *matching(sessions, user_id=user_id, id=session_id))


async def delete_expired_sign_ins(tx: Transaction) -> None:
    await tx.delete(sessions, sessions.c.expires_at <= tx.now)
    await tx.delete(password_attempts, password_attempts.c.until <= tx.now)
    await delete_users(tx, users.c.email.is_(None), users.c.link_expires_at <= tx.now)
