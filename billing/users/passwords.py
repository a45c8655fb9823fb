"""Hashing and checking passwords.

An email address may have several accounts. They share a salt, so that one hash tries a password on all.
Otherwise the time that a sign-in takes would tell how many there are.
"""

import asyncio
import base64
import hmac
import unicodedata
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

import argon2

from saltgate.billing.core.errors import InvalidInputError

SHORTEST, LONGEST = 12, 200

_hasher = argon2.PasswordHasher()  # Argon2id, with RFC 9106's parameters for 64 MiB
# One at a time, so that a flood of attempts takes neither the memory nor the threads that tokenize.
_thread = ThreadPoolExecutor(1, "passwords")


async def hash_password(password: str, others: Collection[str] = ()) -> str:
    """Check and hash a new password, with the salt of the `others` that its address has already."""
    if not SHORTEST <= len(password) <= LONGEST:
        raise InvalidInputError.of("password", f"must have {SHORTEST} to {LONGEST} characters.")
    return await _hash(_hasher, password, min(map(_salt_of, others), default=None))


async def hashes_of(password: str, candidates: Collection[str]) -> set[str]:
    """Those of the `candidates` that are of this password. With none it takes just as long."""
    recipes = {one.rpartition("$")[0]: one for one in candidates}.values()  # parameters and salt
    made = [] if recipes else [await _hash(_hasher, password, None)]
    for one in recipes:
        hasher = argon2.PasswordHasher.from_parameters(argon2.extract_parameters(one))
        made.append(await _hash(hasher, password, _salt_of(one)))
    return {one for one in candidates if any(hmac.compare_digest(one, other) for other in made)}


async def _hash(hasher: argon2.PasswordHasher, password: str, salt: bytes | None) -> str:
    normal = unicodedata.normalize("NFKC", password)  # keyboards differ in how they spell an accent
    return await asyncio.wrap_future(_thread.submit(hasher.hash, normal, salt=salt))


def _salt_of(password_hash: str) -> bytes:
    return base64.b64decode(password_hash.split("$")[-2] + "==")
