"""Limits on what a stranger may try. They are counted in the database, so all workers share them.

Passwords count by email address, over all its accounts. Anybody who may invite can have an account with
any address, so neither a right password nor a link may wipe out the wrong ones.
"""

import math
from collections.abc import Mapping
from datetime import timedelta

from sqlalchemy import Executable

from saltgate.billing.accounts.credentials import hash_secret
from saltgate.billing.core.errors import TooManyAttemptsError
from saltgate.billing.core.store.transaction import Insert, Transaction
from saltgate.billing.users.tables import password_attempts

Limits = Mapping[bytes, int]
"""The most attempts for each subject, in the order that their rows are locked."""

_WINDOW = timedelta(minutes=15)
# One network runs out long before the address does, so it cannot lock the owner out from elsewhere.
_FOR_EMAIL_FROM_NETWORK, _FOR_EMAIL, _FROM_NETWORK = 5, 30, 50
_FROM_KNOWN_BROWSER = 5
_columns = password_attempts.c


def limits_for(email: str, network: str) -> Limits:
    email = email.strip().lower()
    return {
        hash_secret(f"account {email}"): _FOR_EMAIL,
        hash_secret(f"both {network} {email}"): _FOR_EMAIL_FROM_NETWORK,
        hash_secret(f"address {network}"): _FROM_NETWORK,
    }


def limits_for_known_browser(user_id: str) -> Limits:
    return {hash_secret(f"browser {user_id}"): _FROM_KNOWN_BROWSER}


async def count_attempt(
    tx: Transaction, limits: Limits, what: str = "wrong passwords", window: timedelta = _WINDOW
) -> None:
    """Count an attempt before its check, or many sent together would all pass. If this raises, roll back."""
    for subject, most in limits.items():
        attempts, minutes = await _add_attempt(tx, subject, window)
        if attempts > most:
            wait = f"{minutes} min" if minutes <= 60 else f"{math.ceil(minutes / 60)} hours"
            raise TooManyAttemptsError(f"Too many {what}. Try again in {wait}.")


async def take_back_attempt(tx: Transaction, limits: Limits) -> None:
    for subject in limits:
        counted = _columns.subject == subject, _columns.attempts > 0
        await tx.update(password_attempts, *counted, attempts=_columns.attempts - 1)


async def note_new_password(tx: Transaction, user_id: str) -> None:
    """Have the first sign-in with a new password count as a guess at the address's other accounts."""
    await _add_attempt(tx, _newness_of(user_id))


async def was_password_new(tx: Transaction, user_id: str) -> bool:
    """Whether `note_new_password` was called for the user. It is true only once for each call."""
    noted = _columns.subject == _newness_of(user_id), _columns.until > tx.now
    return await tx.delete(password_attempts, *noted) > 0


def _newness_of(user_id: str) -> bytes:
    return hash_secret(f"new password {user_id}")


async def _add_attempt(tx: Transaction, subject: bytes, window: timedelta = _WINDOW) -> tuple[int, int]:
    """Add an attempt, and return how many there are and in how many minutes they are forgotten."""
    is_over = _columns.subject == subject, _columns.until <= tx.now
    await tx.delete(password_attempts, *is_over)
    first = {"subject": subject, "attempts": 1, "until": tx.now + window}
    attempts, until = (await tx.connection.execute(tx.upsert(password_attempts, _add_one), first)).one()
    return attempts, math.ceil((until - tx.now) / timedelta(minutes=1))


def _add_one(insert: Insert) -> Executable:
    one_more = {"attempts": _columns.attempts + 1}
    statement = insert.on_conflict_do_update(index_elements=["subject"], set_=one_more)
    return statement.returning(_columns.attempts, _columns.until)
