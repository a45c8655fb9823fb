"""Signing in: checking a password within the limits on guessing, and starting a session."""

import hmac
from datetime import timedelta

from saltgate.billing.accounts.credentials import hash_secret, new_secret
from saltgate.billing.core.errors import InvalidInputError, TooManyAttemptsError
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.users import repository, throttle
from saltgate.billing.users.passwords import hashes_of
from saltgate.billing.users.schemas import Session, SignIn, SignInClient, UserAccount
from saltgate.billing.users.tables import sessions

SESSION_LIFE = timedelta(days=14)


async def accounts_opened_by(
    database: Database, email: str, password: str, client: SignInClient
) -> list[UserAccount]:
    """The accounts that the password opens. Raises if none. No transaction is open while it is hashed."""
    async with database.read() as tx:
        accounts = await repository.accounts_of(tx, email)
    try:
        return await _try(database, password, accounts, throttle.limits_for(email, client.network))
    except TooManyAttemptsError:
        # Others' guesses must not lock a user out of a browser that has signed in before.
        token = client.browser_token.encode()
        known = [one for one in accounts if hmac.compare_digest(_browser_token(one).encode(), token)]
        if not known:
            raise
    limits = throttle.limits_for_known_browser(known[0].user.id)
    return await _try(database, password, known, limits, tries_all_accounts=False)


async def start_session(tx: Transaction, account: UserAccount, client: SignInClient) -> SignIn:
    if await repository.password_hash_of(tx, account.user.id) != account.password_hash:
        raise _wrong()  # it has changed since it was checked
    session = Session(
        new_id("ses", tx.now), account.user.id, client.address, client.browser, tx.now, tx.now + SESSION_LIFE
    )
    await tx.add(sessions, session, secret_hash=hash_secret(secret := new_secret("")))
    return SignIn(secret, _browser_token(account))


async def _try(
    database: Database,
    password: str,
    accounts: list[UserAccount],
    limits: throttle.Limits,
    *,
    tries_all_accounts: bool = True,
) -> list[UserAccount]:
    async with database.write() as tx:
        await throttle.count_attempt(tx, limits)
    right = await hashes_of(password, [one.password_hash for one in accounts])
    if not (opened := [one for one in accounts if one.password_hash in right]):
        raise _wrong()
    async with database.write() as tx:
        are_new = [await throttle.was_password_new(tx, one.user.id) for one in opened if tries_all_accounts]
        if not any(are_new):
            await throttle.take_back_attempt(tx, limits)
    return opened


def _browser_token(account: UserAccount) -> str:
    """Proof that a browser has signed in to the account before. It changes with the password."""
    return hmac.digest(account.password_hash.encode(), account.user.id.encode(), "sha256").hex()


def _wrong() -> InvalidInputError:
    return InvalidInputError("The email address or the password is wrong.")
