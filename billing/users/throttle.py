"""Limits on guessing passwords. They are counted in the database, so all workers share them."""

import math
from datetime import timedelta

from sqlalchemy import Executable

from billing.accounts.credentials import hash_secret
from billing.errors import TooManyAttemptsError
from billing.store.transaction import Insert, Transaction
from billing.users.tables import password_attempts

_WINDOW = timedelta(minutes=15)
# One address runs out long before the account does, so it cannot lock the owner out from elsewhere.
_FOR_ACCOUNT_FROM_ADDRESS, _FOR_ACCOUNT, _FROM_ADDRESS = 5, 30, 50

_columns = password_attempts.c


async def count_attempt(tx: Transaction, email: str, address: str) -> None:
    """Before the password is checked, or attempts sent together would all pass. If it raises, roll back."""
    for subject, most in _limits(email, address).items():
        is_over = _columns.subject == subject, _columns.until <= tx.now
        await tx.connection.execute(password_attempts.delete().where(*is_over))
        first = {"subject": subject, "attempts": 1, "until": tx.now + _WINDOW}
        attempts, until = (await tx.connection.execute(tx.upsert(password_attempts, _add_one), first)).one()
        if attempts > most:
            minutes = math.ceil((until - tx.now) / timedelta(minutes=1))
            raise TooManyAttemptsError(f"Too many wrong passwords. Try again in {minutes} min.")


async def forgive_attempts(tx: Transaction, email: str, address: str) -> None:
    """The address only gets this one back, or its own account would let it go on guessing at others."""
    *of_account, of_address = _limits(email, address)
    for subject in of_account:
        await tx.connection.execute(password_attempts.delete().where(_columns.subject == subject))
    one_less = password_attempts.update().values(attempts=_columns.attempts - 1)
    await tx.connection.execute(one_less.where(_columns.subject == of_address, _columns.attempts > 0))


def _limits(email: str, address: str) -> dict[bytes, int]:
    """In the order that their rows are locked."""
    email = email.strip().lower()
    return {
        hash_secret(f"account {email}"): _FOR_ACCOUNT,
        hash_secret(f"both {address} {email}"): _FOR_ACCOUNT_FROM_ADDRESS,
        hash_secret(f"address {address}"): _FROM_ADDRESS,
    }


def _add_one(insert: Insert) -> Executable:
    statement = insert.on_conflict_do_update(
        index_elements=["subject"], set_={"attempts": _columns.attempts + 1}
    )
    return statement.returning(_columns.attempts, _columns.until)
