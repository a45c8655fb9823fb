from datetime import timedelta

from billing.accounts.credentials import hash_secret, new_secret
from billing.errors import InvalidInputError
from billing.ids import new_id
from billing.store.database import Database
from billing.store.transaction import Transaction
from billing.users import repository
from billing.users.passwords import is_password
from billing.users.schemas import Client, Session, User
from billing.users.tables import sessions
from billing.users.throttle import count_attempt, forgive_attempts

SESSION_LIFE = timedelta(days=14)


async def sign_in(database: Database, email: str, password: str, client: Client) -> str:
    """Returns the new session's secret."""
    user, password_hash = await check_password(database, email, password, client)
    async with database.write() as tx:
        if await repository.password_hash_of(tx, user.id) != password_hash:  # it changed meanwhile
            raise _wrong()
        return await start_session(tx, user, client)


async def check_password(database: Database, email: str, password: str, client: Client) -> tuple[User, str]:
    """Returns the user and its password's hash. No transaction is open during the slow part."""
    async with database.write() as tx:
        await count_attempt(tx, email, client.address)
        user = await repository.find_user(tx, email)
        password_hash = await repository.password_hash_of(tx, user.id) if user else None
    if not (await is_password(password, password_hash) and user and password_hash):
        raise _wrong()
    async with database.write() as tx:
        await forgive_attempts(tx, email, client.address)
    return user, password_hash


async def start_session(tx: Transaction, user: User, client: Client) -> str:
    """Returns its secret, which is not stored."""
    session = Session(
        new_id("ses", tx.now), user.id, client.address, client.browser, tx.now, tx.now + SESSION_LIFE
    )
    await tx.add(sessions, session, secret_hash=hash_secret(secret := new_secret("")))
    return secret


def _wrong() -> InvalidInputError:
    return InvalidInputError("The email address or the password is wrong.")
