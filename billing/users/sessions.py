"""Signing in: checking a password within the limits on guessing, the second step, and sessions."""

import hmac
from contextlib import suppress
from datetime import timedelta

from saltgate.billing.accounts.credentials import hash_secret, new_secret
from saltgate.billing.core.cipher import Cipher
from saltgate.billing.core.errors import ForbiddenError, InvalidInputError, StoreError, TooManyAttemptsError
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.installation import lock_installation
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.users import codes, repository, rules, throttle
from saltgate.billing.users.passwords import hashes_of
from saltgate.billing.users.schemas import (
    PendingSignIn,
    SecondStep,
    Session,
    SignIn,
    SignInClient,
    SignInMethod,
    User,
    UserAccount,
)
from saltgate.billing.users.tables import pending_sign_ins, sessions

SESSION_LIFE = timedelta(days=14)
USE_PRECISION = timedelta(minutes=5)

_PROVIDER_SESSION_LIFE = timedelta(days=1)  # the provider does not tell us when somebody leaves the company
_PENDING_LIFE = timedelta(minutes=10)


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


async def start_session(
    tx: Transaction, account: UserAccount, client: SignInClient, method: SignInMethod = "password"
) -> SignIn:
    """Sign in a user who has shown the password, or has just chosen it."""
    await lock_installation(tx)
    if await repository.password_hash_of(tx, account.user.id) != account.password_hash:
        raise _wrong()  # it has changed since it was checked
    return SignIn(await admit(tx, account.user, client, method), _browser_token(account))


async def admit(tx: Transaction, user: User, client: SignInClient, method: SignInMethod) -> str:
    """Every way in ends here, under the installation's lock. Returns the secret for the browser to keep.

    For a user with one-time codes that is of a pending sign-in, which `finish_sign_in` makes a session of.
    """
    if method != "provider" and await rules.are_passwords_off(tx, user.tenant_id):
        raise ForbiddenError("This account signs in through its company's provider, and takes no password.")
    if not await codes.find_authenticator(tx, user.id):
        return await _add_session(tx, user.id, client, method, None)
    pending = PendingSignIn(new_id("pend", tx.now), user.id, method, tx.now + _PENDING_LIFE)
    await tx.add(pending_sign_ins, pending, secret_hash=hash_secret(secret := new_secret("")))
    return secret


async def finish_sign_in(
    database: Database, cipher: Cipher, secret: str, code: str, client: SignInClient
) -> SignIn:
    """Take the one-time code or recovery code that a pending sign-in waits for, and start its session."""
    async with database.read() as tx:
        user = await repository.get_user(tx, (await _pending(tx, secret)).user_id)
    async with codes.spending(database, cipher, user, code) as (tx, second_step):
        pending = await _pending(tx, secret)
        await tx.delete(pending_sign_ins, pending_sign_ins.c.id == pending.id)
        session_secret = await _add_session(tx, user.id, client, pending.method, second_step)
    return SignIn(session_secret, client.browser_token)


async def note_use(database: Database, session: Session) -> None:
    """Keep `last_used_at` nearly current. A page is shown even if that cannot be written."""
    if database.clock() - (session.last_used_at or session.created_at) >= USE_PRECISION:
        with suppress(StoreError):
            async with database.write() as tx:
                await tx.update(sessions, sessions.c.id == session.id, last_used_at=tx.now)


async def _pending(tx: Transaction, secret: str) -> PendingSignIn:
    if pending := await repository.find_pending_sign_in(tx, secret):
        return pending
    raise ForbiddenError("This sign-in has ended. Start again.")


async def _add_session(
    tx: Transaction, user_id: str, client: SignInClient, method: SignInMethod, second_step: SecondStep | None
) -> str:
    session = Session(
        id=new_id("ses", tx.now),
        user_id=user_id,
        address=client.address,
        browser=client.browser,
        created_at=tx.now,
        expires_at=tx.now + (_PROVIDER_SESSION_LIFE if method == "provider" else SESSION_LIFE),
        method=method,
        second_step=second_step,
        last_used_at=tx.now,
    )
    await tx.add(sessions, session, secret_hash=hash_secret(secret := new_secret("")))
    return secret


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
