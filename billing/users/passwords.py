import asyncio
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import argon2

from billing.errors import InvalidInputError

SHORTEST, LONGEST = 12, 200

_hasher = argon2.PasswordHasher()  # Argon2id, with RFC 9106's parameters for 64 MiB
# One at a time, so that a flood of attempts takes neither the memory nor the threads that tokenize.
_thread = ThreadPoolExecutor(1, "passwords")


async def hash_password(password: str) -> str:
    if not SHORTEST <= len(password) <= LONGEST:
        raise InvalidInputError(f"'password' must have {SHORTEST} to {LONGEST} characters.", param="password")
    return await asyncio.wrap_future(_thread.submit(_hasher.hash, _normal(password)))


async def is_password(password: str, password_hash: str | None) -> bool:
    return await asyncio.wrap_future(_thread.submit(_verify, _normal(password), password_hash))


def _verify(password: str, password_hash: str | None) -> bool:
    if password_hash is None:
        _hasher.hash(password)  # it takes as long, so the time does not tell who has an account
        return False
    try:
        return _hasher.verify(password_hash, password)
    except argon2.exceptions.VerifyMismatchError:
        return False


def _normal(password: str) -> str:
    """Keyboards differ in how they spell an accent."""
    return unicodedata.normalize("NFKC", password)
