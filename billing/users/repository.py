from sqlalchemy import ColumnElement, select

from saltgate.billing.accounts.credentials import hash_secret
from saltgate.billing.core.errors import NotFoundError
from saltgate.billing.core.store.transaction import Transaction, matching
from saltgate.billing.mail.links import DEAD_LINK, find_link
from saltgate.billing.users.invitations import INVITATION
from saltgate.billing.users.schemas import PendingSignIn, Session, SignInMethod, User, UserAccount
from saltgate.billing.users.tables import (
    authenticators,
    identities,
    password_attempts,
    pending_sign_ins,
    recovery_codes,
    sessions,
    users,
)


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
    mailed_to = await find_link(tx, INVITATION, token)
    its = users.c.id == mailed_to if mailed_to else users.c.link_hash == hash_secret(token)
    if user := await tx.first(users, User, its, is_live):
        return user
    raise NotFoundError(DEAD_LINK)


async def list_users(tx: Transaction, tenant_id: str | None) -> list[User]:
    """A tenant's users, or without one the operator's."""
    return await tx.all(users, User, users.c.tenant_id == tenant_id, users.c.email.is_not(None))


async def password_hash_of(tx: Transaction, user_id: str) -> str | None:
    query = select(users.c.password_hash).where(users.c.id == user_id).with_for_update()
    found: str | None = await tx.connection.scalar(query)
    return found


async def delete_users(tx: Transaction, *where: ColumnElement[bool]) -> None:
    for table in (sessions, pending_sign_ins, authenticators, recovery_codes, identities):
        await tx.delete(table, table.c.user_id.in_(select(users.c.id).where(*where)))
    await tx.delete(users, *where)


async def find_session(tx: Transaction, secret: str) -> Session | None:
    its = sessions.c.secret_hash == hash_secret(secret), sessions.c.expires_at > tx.now
    return await tx.first(sessions, Session, *its)


async def find_pending_sign_in(tx: Transaction, secret: str) -> PendingSignIn | None:
    its = pending_sign_ins.c.secret_hash == hash_secret(secret), pending_sign_ins.c.expires_at > tx.now
    return await tx.first(pending_sign_ins, PendingSignIn, *its)


async def list_sessions(tx: Transaction, user_id: str) -> list[Session]:
    return await tx.all(sessions, Session, sessions.c.user_id == user_id, sessions.c.expires_at > tx.now)


async def end_sessions(tx: Transaction, user_id: str, session_id: str | None = None) -> int:
    """End one of the user's sessions, or all with any pending sign-in, and return their number."""
    if session_id is None:
        await tx.delete(pending_sign_ins, pending_sign_ins.c.user_id == user_id)
    return await tx.delete(sessions, *matching(sessions, user_id=user_id, id=session_id))


async def end_other_sessions(tx: Transaction, kept: Session) -> int:
    await tx.delete(pending_sign_ins, pending_sign_ins.c.user_id == kept.user_id)
    return await tx.delete(sessions, sessions.c.user_id == kept.user_id, sessions.c.id != kept.id)


async def end_sessions_by_method(tx: Transaction, tenant_id: str | None, *methods: SignInMethod) -> int:
    """End those sessions of a tenant's users, or of the operator's, that began in one of these ways."""
    theirs = select(users.c.id).where(users.c.tenant_id == tenant_id)
    pending = pending_sign_ins.c
    await tx.delete(pending_sign_ins, pending.user_id.in_(theirs), pending.method.in_(methods))
    is_live = sessions.c.expires_at > tx.now
    return await tx.delete(sessions, sessions.c.user_id.in_(theirs), sessions.c.method.in_(methods), is_live)


async def delete_expired_sign_ins(tx: Transaction) -> None:
    await tx.delete(sessions, sessions.c.expires_at <= tx.now)
    await tx.delete(pending_sign_ins, pending_sign_ins.c.expires_at <= tx.now)
    await tx.delete(password_attempts, password_attempts.c.until <= tx.now)
    await delete_users(tx, users.c.email.is_(None), users.c.link_expires_at <= tx.now)
